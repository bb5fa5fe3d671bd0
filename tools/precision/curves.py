"""Trains a model on Python sources in bf16 and in FP8, and compares the losses.

Writes PRECISION-SEED.jsonl and curves.svg into FOLDER, and fails unless each validation loss is within 0.5 % of that of
bf16 with the same seed. No token is seen twice.
"""

import argparse
import hashlib
import json
import math
import statistics
import subprocess
import sys
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

BATCH, SEQ_LEN = 16, 2048
# The shares of the tokens for training, validation and nothing.
SPLIT = [98, 2, 0]
BOUND = 0.005
# GPT-2 makes a token of about 2.2 bytes of Python.
BYTES_PER_TOKEN = 2.6
# Larger files are mostly generated, and repeat themselves.
MAX_FILE_BYTES = 200_000
COLOURS = {"bf16": "#444444", "fp8": "#d55e00", "mxfp8": "#0072b2"}
# The chart's points are means of so many steps.
SMOOTHED = 10

Curves = dict[str, list[float]]
Metrics = list[dict[str, Any]]


def read_source(path: Path) -> str:
    return path.read_text("utf-8", "replace") if path.is_file() and path.stat().st_size <= MAX_FILE_BYTES else ""


def gather(sources: Path, corpus: Path, text_bytes: float) -> None:
    """Writes each different file once, in an order that follows from the names alone."""
    by_chance = sorted(sources.rglob("*.py"), key=lambda path: hashlib.sha1(bytes(path.relative_to(sources))).digest())
    paths, size = iter(by_chance), 0
    texts: dict[str, None] = {}
    with ThreadPoolExecutor(32) as readers:
        while size < text_bytes and (batch := list(islice(paths, 256))):
            texts |= dict.fromkeys(text for text in readers.map(read_source, batch) if text.strip())
            size = sum(map(len, texts))
    corpus.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))


def prepare(args: argparse.Namespace, work: Path) -> Path:
    corpus, prefix = work / "sources.jsonl", work / "tokens"
    needed = math.ceil((args.steps + 1) * BATCH * SEQ_LEN * sum(SPLIT) / SPLIT[0])
    gather(args.sources, corpus, BYTES_PER_TOKEN * needed)
    subprocess.run([args.binary, "prepare", corpus, "--out", prefix, "--tokenizer", args.tokenizer], check=True)
    tokens = json.loads(prefix.with_suffix(".json").read_text())["tokens"]
    if tokens < needed:
        sys.exit(f"{args.sources} gives {tokens} tokens, and {needed} are needed; name a larger folder with --sources")
    return prefix


def read_metrics(path: Path) -> Metrics:
    """The file's whole lines."""
    return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []


def column(metrics: Metrics, key: str) -> list[float]:
    return [row[key] for row in metrics if key in row]


def run(binary: str, config: Path, settings: dict[str, Any]) -> Metrics:
    """Trains in a folder that is then removed, and returns the metrics."""
    with TemporaryDirectory() as work:
        keys = {**settings, "output.dir": str(Path(work) / "run")}
        overrides = [f"--set={key}={json.dumps(value, ensure_ascii=False)}" for key, value in keys.items()]
        subprocess.run([binary, "--config", config, *overrides], check=True)
        return read_metrics(Path(work) / "run" / "metrics.jsonl")


def on_tokens(tokens: Path, tokenizer: str, steps: int) -> dict[str, Any]:
    """The settings that every run shares. The config gives the model and the learning rate's schedule."""
    return {
        "data.train": str(tokens),
        "data.split": SPLIT,
        "data.tokenizer": tokenizer,
        "data.seq_len": SEQ_LEN,
        "train.steps": steps,
        "train.global_batch": BATCH,
        "train.micro_batch": BATCH,
    }


def panel(title: str, curves: Curves, colours: dict[str, str], left: int, ticks: list[float]) -> list[str]:
    def height(value: float) -> float:
        return 230 - 200 * (value - ticks[0]) / (ticks[-1] - ticks[0])

    parts = [
        f'<text x="{left}" y="18">{title}</text>',
        f'<text x="{left + 150}" y="264" text-anchor="middle">step</text>',
    ]
    for tick in ticks:
        parts.append(f'<path d="M{left} {height(tick):.0f}h305" stroke="#ddd"/>')
        parts.append(f'<text x="{left - 6}" y="{height(tick) + 4:.0f}" text-anchor="end">{tick:g}</text>')
    steps = SMOOTHED * max(map(len, curves.values()))
    for third in range(4):
        parts.append(f'<text x="{left + 100 * third}" y="247" text-anchor="middle">{steps * third // 3}</text>')
    for name, values in curves.items():
        shown = ((i, value) for i, value in enumerate(values) if ticks[0] <= value <= ticks[-1])
        points = (f"{left + 300 * (i + 0.5) * SMOOTHED / steps:g},{height(value):.1f}" for i, value in shown)
        parts.append(f'<polyline points="{" ".join(points)}" fill="none" stroke="{colours[name]}"/>')
    return parts


def svg(parts: list[str]) -> str:
    head = '<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 720 272" font-family="sans-serif" font-size="12">'
    return "\n".join([head, '<rect width="720" height="272" fill="white"/>', *parts, "</svg>\n"])


def smoothed(values: list[float]) -> list[float]:
    return [statistics.mean(values[i : i + SMOOTHED]) for i in range(0, len(values), SMOOTHED)]


def chart(losses: Curves) -> str:
    means = {name: smoothed(values) for name, values in losses.items()}
    percents = {name: [100 * (a / b - 1) for a, b in zip(values, losses["bf16"])] for name, values in losses.items()}
    gaps = {name: smoothed(values) for name, values in percents.items()}
    widest = max(1, math.ceil(max(abs(gap) for values in gaps.values() for gap in values)))
    parts = [
        *panel("Loss", means, COLOURS, 40, [0, 3, 6, 9, 12]),
        *panel("Against bf16, %", gaps, COLOURS, 400, [widest * half / 2 for half in range(-2, 3)]),
        *(
            f'<text x="300" y="{48 + 14 * i}" fill="{COLOURS[name]}">{name}</text>'
            for i, name in enumerate(losses)
        ),
    ]
    return svg(parts)


def report_run(name: str, metrics: Metrics, bf16: Metrics) -> float:
    """Prints a run's results, and returns its validation loss's gap to bf16's."""
    loss = column(metrics, "valid_loss")[-1]
    gap = loss / column(bf16, "valid_loss")[-1] - 1
    norms = column(metrics, "grad_norm")
    saturated = sum(map(bool, column(metrics, "saturated_tensors")))
    print(f"{name:14} validation loss {loss:.4f}, {gap:+.2%}; {saturated} steps with saturated tensors; "
          f"largest gradient norm after the first fifth {max(norms[len(norms) // 5:]):.2f}")
    return gap


def report(precision: str, seeds: list[int], runs: dict[str, list[Metrics]]) -> float:
    """Prints a precision's results, and returns the size of its largest gap to bf16."""
    pairs = zip(seeds, runs[precision], runs["bf16"])
    gaps = [report_run(f"{precision}, seed {seed}", metrics, bf16) for seed, metrics, bf16 in pairs]
    if precision != "bf16" and len(gaps) > 1:
        error = statistics.stdev(gaps) / math.sqrt(len(gaps))
        print(f"{precision}: mean {statistics.mean(gaps):+.2%}, standard error {error:.2%}")
    return max(map(abs, gaps))


def mean_losses(runs: list[Metrics]) -> list[float]:
    return [statistics.mean(step) for step in zip(*(column(metrics, "loss") for metrics in runs))]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary", help="primus-rt")
    parser.add_argument("tokenizer", help="GPT-2's tokenizer.json, or its hub id")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--sources", type=Path, default=sysconfig.get_path("purelib"), help="default: %(default)s")
    parser.add_argument("--config", default=Path(__file__).with_name("hybrid.toml"))
    parser.add_argument("--steps", type=int, default=1500)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0], help="of the weights and the data's order")
    parser.add_argument("--precisions", nargs="+", choices=COLOURS, default=["fp8"], help="those to compare with bf16")
    parser.add_argument("--reuse", action="store_true", help="keep FOLDER's runs, and train only those that it lacks")
    args = parser.parse_args()
    if args.steps < 1 or min(args.seeds) < 0:
        parser.error("--steps must be at least 1, and --seeds at least 0")

    args.folder.mkdir(parents=True, exist_ok=True)
    precisions, seeds = list(dict.fromkeys(["bf16", *args.precisions])), sorted(set(args.seeds))
    paths = {(name, seed): args.folder / f"{name}-{seed}.jsonl" for seed in seeds for name in precisions}
    reused = [path for path in paths.values() if args.reuse and path.exists()]
    for path in reused:
        if len(column(read_metrics(path), "loss")) != args.steps:
            parser.error(f"{path} does not have {args.steps} steps; remove it, or leave out --reuse")
        print(f"reusing {path}")
    if missing := {key: path for key, path in paths.items() if path not in reused}:
        with TemporaryDirectory() as work:
            settings = on_tokens(prepare(args, Path(work)), args.tokenizer, args.steps)
            for (name, seed), path in missing.items():
                metrics = run(args.binary, args.config, {**settings, "train.precision": name, "train.seed": seed})
                path.write_text("".join(json.dumps(row) + "\n" for row in metrics))
    runs = {name: [read_metrics(paths[name, seed]) for seed in seeds] for name in precisions}
    (args.folder / "curves.svg").write_text(chart({name: mean_losses(runs[name]) for name in precisions}))
    sys.exit(0 if max(report(name, seeds, runs) for name in precisions) <= BOUND else 1)


if __name__ == "__main__":
    main()
