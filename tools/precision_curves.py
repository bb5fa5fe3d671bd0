"""Trains gdn-300m on Python sources in bf16, fp8 and mxfp8, and compares the losses.

Writes PRECISION.jsonl and curves.svg into FOLDER, and fails unless the means of the last 50 losses are within 1 % of
bf16's. It takes about four minutes on an H100. The text and the checkpoints go to a temporary folder.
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


def train(args: argparse.Namespace, precision: str, tokens: Path, run: Path) -> list[float]:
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
    subprocess.run([args.binary, "--config", args.config, f"--stop-after={args.stop_after}", *overrides], check=True)
    metrics = shutil.copy(run / "metrics.jsonl", args.folder / f"{precision}.jsonl")
    shutil.rmtree(run)
    return [json.loads(line)["loss"] for line in Path(metrics).read_text().splitlines()]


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


def chart(losses: Curves) -> str:
    means = {
        name: [statistics.mean(values[i : i + SMOOTHED]) for i in range(0, len(values), SMOOTHED)]
        for name, values in losses.items()
    }
    gaps = {name: [100 * (a / b - 1) for a, b in zip(values, means["bf16"])] for name, values in means.items()}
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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary", help="primus-rt")
    parser.add_argument("tokenizer", help="GPT-2's tokenizer.json, or its hub id")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--sources", type=Path, default=sysconfig.get_path("purelib"), help="default: %(default)s")
    parser.add_argument("--config", default=Path(__file__).parent.parent / "configs/gdn-300m.toml")
    parser.add_argument("--stop-after", type=int, default=STEPS, metavar="STEP", help="without shortening the schedule")
    args = parser.parse_args()

    args.folder.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory() as work:
        tokens = prepare(args, Path(work))
        losses = {precision: train(args, precision, tokens, Path(work) / "run") for precision in COLOURS}
    (args.folder / "curves.svg").write_text(chart(losses))
    means = {name: statistics.mean(values[-LAST:]) for name, values in losses.items()}
    gaps = {name: mean / means["bf16"] - 1 for name, mean in means.items()}
    for name, mean in means.items():
        print(f"{name:6} {mean:.4f} {gaps[name]:+.2%}")
    sys.exit(0 if all(abs(gap) <= 0.01 for gap in gaps.values()) else 1)


if __name__ == "__main__":
    main()
