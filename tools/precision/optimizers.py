"""Compares Muon with AdamW: the steps and the time to a validation loss on Python sources.

Each training run leaves a small file in FOLDER, so the runs can be made at different times. They see the same tokens in
the same order, none twice, and each has a whole schedule: a fifteenth of warm-up, and a linear decay to zero.
"""

import argparse
import hashlib
import json
import math
import statistics
import sys
import sysconfig
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from curves import BATCH, SEQ_LEN, column, on_tokens, panel, prepare, run, smoothed, svg

SHADES = {"adamw": ["#bbbbbb", "#444444", "#888888", "#0072b2"], "muon": ["#d55e00", "#e69f00", "#cc79a7"]}

Result = dict[str, Any]


def recipe(text: str) -> Result:
    """Parses OPTIMIZER:PRECISION:RATE:STEPS."""
    optimizer, precision, rate, steps = text.split(":")
    if optimizer not in SHADES or int(steps) < 1:
        raise ValueError(text)
    return {"optimizer": optimizer, "precision": precision, "lr": float(rate), "steps": int(steps)}


def label(result: Result) -> str:
    return f"{result['optimizer']} {result['precision']} {result['lr']:g} {result['steps']}"


def train_one(args: argparse.Namespace, tokens: Path, one: Result) -> Result:
    settings = {
        "train.precision": one["precision"],
        "optimizer.name": one["optimizer"],
        "optimizer.lr": one["lr"],
        "optimizer.warmup_steps": one["steps"] // 15,
    }
    metrics = run(args.binary, args.config, on_tokens(tokens, args.tokenizer, one["steps"]) | settings)
    norms = column(metrics, "grad_norm")
    return one | {
        "data": hashlib.sha1(tokens.with_suffix(".bin").read_bytes()).hexdigest(),
        "valid_loss": column(metrics, "valid_loss")[-1],
        "largest_late_grad_norm": max(norms[len(norms) // 5 :]),
        "saturated_steps": sum(map(bool, column(metrics, "saturated_tensors"))),
        "step_ms": 1000 * BATCH * SEQ_LEN / statistics.median(column(metrics, "tokens_per_s")),
        "losses": [round(loss, 3) for loss in smoothed(column(metrics, "loss"))],
    }


def train(args: argparse.Namespace) -> None:
    if max(one["steps"] for one in args.runs) > args.steps:
        sys.exit(f"the data is for {args.steps} steps; raise --steps, and repeat the runs that {args.folder} has")
    args.folder.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory() as work:
        tokens = prepare(args, Path(work))
        for one in args.runs:
            path = args.folder / f"{label(one).replace(' ', '-')}.json"
            path.write_text(json.dumps(train_one(args, tokens, one)) + "\n")


def chart(results: list[Result]) -> str:
    curves = {label(result): result["losses"] for result in results}
    colours: dict[str, str] = {}
    for optimizer, shades in SHADES.items():
        names = [name for name in curves if name.startswith(optimizer)]
        colours |= {name: shades[i % len(shades)] for i, name in enumerate(names)}
    low = math.floor(4 * min(map(min, curves.values()))) / 4
    legend = (f'<text x="200" y="{48 + 14 * i}" fill="{colours[name]}">{name}</text>' for i, name in enumerate(curves))
    whole = panel("Loss on unseen batches", curves, colours, 40, [0, 3, 6, 9, 12])
    close = panel("The same, enlarged", curves, colours, 400, [low + quarter / 4 for quarter in range(5)])
    return svg([*whole, *close, *legend])


def report(args: argparse.Namespace) -> None:
    results = [json.loads(path.read_text()) for path in args.folder.glob("*.json")]
    results.sort(key=lambda result: (result["optimizer"], result["precision"], result["lr"], result["steps"]))
    baselines = [result for result in results if (result["optimizer"], result["precision"]) == ("adamw", "bf16")]
    if not baselines or len({result["data"] for result in results}) > 1:
        sys.exit(f"{args.folder} must hold runs on the same data, one of them with adamw in bf16")
    (args.folder / "optimizer-curves.svg").write_text(chart(results))
    print("| Optimizer | Precision | Peak rate | Steps | Validation loss |\n| --- | --- | --- | --- | --- |")
    for one in results:
        print(f"| {one['optimizer']} | {one['precision']} | {one['lr']:g} | {one['steps']:,} | {one['valid_loss']:.4f} |")

    best = min(baselines, key=lambda result: result["valid_loss"])
    reached = [one for one in results if one["optimizer"] == "muon" and one["valid_loss"] <= best["valid_loss"]]
    if not reached:
        sys.exit(f"no run of Muon reaches {best['valid_loss']:.4f}")
    first = min(reached, key=lambda result: result["steps"])
    print(f"\nMuon reaches {best['valid_loss']:.4f} in {first['steps'] / best['steps']:.0%} of the steps.")
    if args.peer_ms:
        ours, peer = first["steps"] * (args.muon_ms or first["step_ms"]), best["steps"] * args.peer_ms
        print(f"That takes {ours / 1000:.1f} s, against the peer's {peer / 1000:.1f} s: {peer / ours:.2f} times sooner.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(required=True)

    training = commands.add_parser("train", help="make some runs")
    training.set_defaults(command=train)
    training.add_argument("binary", help="primus-rt")
    training.add_argument("tokenizer", help="GPT-2's tokenizer.json, or its hub id")
    training.add_argument("folder", type=Path)
    training.add_argument("runs", nargs="+", type=recipe, metavar="OPTIMIZER:PRECISION:RATE:STEPS")
    training.add_argument("--sources", type=Path, default=sysconfig.get_path("purelib"), help="default: %(default)s")
    training.add_argument("--config", type=Path, default=Path(__file__).with_name("hybrid.toml"))
    training.add_argument("--steps", type=int, default=1500, help="the steps that the data must last for")

    reporting = commands.add_parser("report", help="print the runs' table, and write optimizer-curves.svg")
    reporting.set_defaults(command=report)
    reporting.add_argument("folder", type=Path)
    reporting.add_argument("--peer-ms", type=float, help="the peer's time for a step")
    reporting.add_argument("--muon-ms", type=float, help="our time for a step; default: that of the run itself")

    args = parser.parse_args()
    args.command(args)


if __name__ == "__main__":
    main()
