"""Trains gdn-300m on Python sources in bf16, fp8 and mxfp8, and compares the losses.

Writes PRECISION.jsonl and curves.svg into FOLDER, and fails unless the means of the last 50 losses are within 1 % of
bf16's. It takes about four minutes on an H100. With --only, the other curves are those that FOLDER has already.
"""

import argparse
import hashlib
import json
import math
import shutil
import statistics
import subprocess
import sys
import sysconfig
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory

STEPS, BATCH, SEQ_LEN, LAST = 610, 16, 2048, 50
# GPT-2 makes a token of about 2.2 bytes of Python.
TEXT_BYTES = 56_000_000
# Larger files are mostly generated, and repeat themselves.
MOST_FILE_BYTES = 200_000
COLOURS = {"bf16": "#444444", "fp8": "#d55e00", "mxfp8": "#0072b2"}
# The chart's points are means of so many steps.
SMOOTHED = 10

Curves = dict[str, list[float]]


def read_source(path: Path) -> str:
    return path.read_text("utf-8", "replace") if path.is_file() and path.stat().st_size <= MOST_FILE_BYTES else ""


def gather(sources: Path, corpus: Path) -> None:
    """Writes each different file once, in an order that follows from the names alone."""
    by_chance = sorted(sources.rglob("*.py"), key=lambda path: hashlib.sha1(bytes(path.relative_to(sources))).digest())
    paths, size = iter(by_chance), 0
    texts: dict[str, None] = {}
    with ThreadPoolExecutor(32) as readers:
        while size < TEXT_BYTES and (batch := list(islice(paths, 256))):
            texts |= dict.fromkeys(text for text in readers.map(read_source, batch) if text.strip())
            size = sum(map(len, texts))
    corpus.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))


def prepare(args: argparse.Namespace, work: Path) -> Path:
    corpus, prefix = work / "sources.jsonl", work / "tokens"
    gather(args.sources, corpus)
    subprocess.run([args.binary, "prepare", corpus, "--out", prefix, "--tokenizer", args.tokenizer], check=True)
    tokens, needed = json.loads(prefix.with_suffix(".json").read_text())["tokens"], STEPS * BATCH * SEQ_LEN + 1
    if tokens < needed:
        sys.exit(f"{args.sources} gives {tokens} tokens, and {needed} are needed; name a larger folder with --sources")
    return prefix


def read_losses(metrics: Path) -> list[float]:
    """Those of its whole lines."""
    return [json.loads(line)["loss"] for line in metrics.read_text().split("\n")[:-1]] if metrics.exists() else []


def train(args: argparse.Namespace, precision: str, tokens: Path, run: Path) -> None:
    """The recipe keeps its model and its schedule of rates, which ends with the run."""
    settings = {
        "data.train": str(tokens),
        "data.tokenizer": args.tokenizer,
        "data.seq_len": SEQ_LEN,
        "train.steps": STEPS,
        "train.global_batch": BATCH,
        "train.micro_batch": BATCH,
        "train.precision": precision,
        "output.dir": str(run),
    }
    overrides = [f"--set={key}={json.dumps(value, ensure_ascii=False)}" for key, value in settings.items()]
    command = [args.binary, "--config", args.config, f"--stop-after={args.stop_after}", *overrides]
    with subprocess.Popen(command) as job:
        while job.poll() is None and len(read_losses(run / "metrics.jsonl")) < args.stop_after:
            time.sleep(0.2)
        job.kill()  # Nothing needs its checkpoint.
    if len(read_losses(run / "metrics.jsonl")) < args.stop_after:
        sys.exit(f"the run in {precision} ended before step {args.stop_after}")
    shutil.copy(run / "metrics.jsonl", args.folder / f"{precision}.jsonl")


def panel(title: str, curves: Curves, left: int, ticks: list[float]) -> list[str]:
    def height(value: float) -> float:
        return 230 - 200 * (value - ticks[0]) / (ticks[-1] - ticks[0])

    parts = [
        f'<text x="{left}" y="18">{title}</text>',
        f'<text x="{left + 150}" y="264" text-anchor="middle">step</text>',
    ]
    for tick in ticks:
        parts.append(f'<path d="M{left} {height(tick):.0f}h305" stroke="#ddd"/>')
        parts.append(f'<text x="{left - 6}" y="{height(tick) + 4:.0f}" text-anchor="end">{tick:g}</text>')
    parts += [
        f'<text x="{left + step // 2}" y="247" text-anchor="middle">{step}</text>' for step in range(0, STEPS, 200)
    ]
    for name, values in curves.items():
        points = (f"{left + (i + 0.5) * SMOOTHED / 2:g},{height(value):.1f}" for i, value in enumerate(values))
        parts.append(f'<polyline points="{" ".join(points)}" fill="none" stroke="{COLOURS[name]}"/>')
    return parts


def smoothed(values: list[float]) -> list[float]:
    return [statistics.mean(values[i : i + SMOOTHED]) for i in range(0, len(values), SMOOTHED)]


def chart(losses: Curves) -> str:
    means = {name: smoothed(values) for name, values in losses.items()}
    percents = {name: [100 * (a / b - 1) for a, b in zip(values, losses["bf16"])] for name, values in losses.items()}
    gaps = {name: smoothed(values) for name, values in percents.items()}
    widest = max(1, math.ceil(max(abs(gap) for values in gaps.values() for gap in values)))
    parts = [
        '<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 720 272" font-family="sans-serif" font-size="12">',
        '<rect width="720" height="272" fill="white"/>',
        *panel("Loss", means, 40, [0, 3, 6, 9, 12]),
        *panel("Against bf16, %", gaps, 400, [widest * half / 2 for half in range(-2, 3)]),
        *(
            f'<text x="300" y="{48 + 14 * i}" fill="{colour}">{name}</text>'
            for i, (name, colour) in enumerate(COLOURS.items())
        ),
    ]
    return "\n".join([*parts, "</svg>\n"])


def report(name: str, losses: list[float], plain: list[float]) -> float:
    """Compares the last steps that both curves have, and returns the size of the gap."""
    steps = min(len(losses), len(plain))
    mean, plain_mean = (statistics.mean(values[:steps][-LAST:]) for values in (losses, plain))
    print(f"{name:6} up to step {steps}: {mean:.4f}, {mean / plain_mean - 1:+.2%}")
    return abs(mean / plain_mean - 1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary", help="primus-rt")
    parser.add_argument("tokenizer", help="GPT-2's tokenizer.json, or its hub id")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--sources", type=Path, default=sysconfig.get_path("purelib"), help="default: %(default)s")
    parser.add_argument("--config", default=Path(__file__).parent.parent / "configs/gdn-300m.toml")
    parser.add_argument("--stop-after", type=int, default=STEPS, metavar="STEP", help="without shortening the schedule")
    parser.add_argument("--only", nargs="+", choices=COLOURS, default=list(COLOURS), help="the precisions to train in")
    args = parser.parse_args()
    if "bf16" not in args.only and not (args.folder / "bf16.jsonl").exists():
        parser.error(f"{args.folder} has no bf16.jsonl to compare with; add bf16 to --only")
    if not 1 <= args.stop_after <= STEPS:
        parser.error(f"--stop-after must be from 1 to {STEPS}")

    args.folder.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory() as work:
        tokens = prepare(args, Path(work))
        for precision in args.only:
            train(args, precision, tokens, Path(work) / precision)
    losses = {name: values for name in COLOURS if (values := read_losses(args.folder / f"{name}.jsonl"))}
    (args.folder / "curves.svg").write_text(chart(losses))
    sys.exit(0 if max(report(name, values, losses["bf16"]) for name, values in losses.items()) <= 0.01 else 1)


if __name__ == "__main__":
    main()
