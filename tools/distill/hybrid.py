"""Trains a transformer on Python sources, turns three layers in four into GDN, and distills it with the SmolLM2 recipe.

The baseline is plain training from random mixers, for at least the same time. It and the KL each try all --rates.
Prints each curve, and writes distillation-curves.svg into FOLDER. Fails unless distillation closes 90 % of the gap in validation loss,
and beats the baseline.
"""

import argparse
import json
import math
import statistics
import subprocess
import sys
import sysconfig
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

sys.path.append(str(Path(__file__).parents[1] / "precision"))
from curves import BATCH as TEACHER_BATCH
from curves import SEQ_LEN, SPLIT, Metrics, column, on_tokens, prepare, read_metrics, svg

HERE = Path(__file__).parent
RECIPE = HERE.parents[1] / "configs/smollm2-hybrid"
PATTERN = "gdn,gdn,gdn,attention"
# Every evaluation has the same first sequences of the validation data.
VALID_SEQUENCES = 64
BATCH = 8
# The most time that a step of each part takes, in plain steps.
LAYERWISE_COST, KL_COST = 1.15, 1.4
BOUND = 0.9

# Seconds of training, and the validation loss after them.
Curve = list[tuple[float, float]]
Settings = dict[str, Any]


def overrides(settings: Settings) -> list[str]:
    return [f"--set={key}={json.dumps(value, ensure_ascii=False)}" for key, value in settings.items()]


def train(binary: str, config: Path, run: Path, settings: Settings) -> Metrics:
    subprocess.run([binary, "--config", config, *overrides(settings | {"output.dir": str(run)})], check=True)
    return read_metrics(run / "metrics.jsonl")


def curve(metrics: Metrics, start: float = 0.0) -> Curve:
    """Times are counted in median steps, which leaves out compiling, evaluating and saving."""
    step_s = metrics[0]["tokens"] / statistics.median(column(metrics, "tokens_per_s"))
    return [(round(start + row["step"] * step_s, 2), round(row["valid_loss"], 4)) for row in metrics if "valid_loss" in row]


def measure(args: argparse.Namespace, work: Path) -> Iterator[tuple[str, Curve]]:
    tokens = prepare(args, work)
    common = {"data.train": str(tokens), "data.split": SPLIT, "data.seq_len": args.seq_len}
    teacher = work / "teacher"
    settings = on_tokens(tokens, args.tokenizer, args.steps) | common
    settings |= {"eval.batches": VALID_SEQUENCES // TEACHER_BATCH, "optimizer.cooldown_steps": args.steps // 2}
    yield "teacher", curve(train(args.binary, args.config, teacher, settings))
    for name, flags in [("converted", []), ("random", ["--random-mixers"])]:
        subprocess.run([args.binary, "convert", teacher, "--pattern", PATTERN, "--out", work / name, *flags], check=True)

    def starting(model: str, steps: int, seed: int) -> Settings:
        """The students see the teacher's data, in other orders."""
        evaluation = {"eval.every": math.ceil(steps / 4), "eval.batches": VALID_SEQUENCES // BATCH}
        return common | evaluation | {"model.from": str(work / model), "train.steps": steps, "train.seed": seed}

    plain = work / "plain.toml"
    tables = (RECIPE / "kl.toml").read_text().split("\n\n")
    plain.write_text("\n\n".join(table for table in tables if "[distill]" not in table))
    command = [args.binary, "eval", "--json", "--config", plain, *overrides(starting("converted", 1, 1))]
    converted = json.loads(subprocess.check_output(command, cwd=work))["valid_loss"]

    taught = {"distill.teacher": str(teacher)}
    settings = starting("converted", args.layerwise_steps, 1) | taught
    layerwise = curve(train(args.binary, RECIPE / "layerwise.toml", work / "layerwise", settings))
    yield "layerwise", [(0.0, round(converted, 4)), *layerwise]
    plain_steps = math.ceil(LAYERWISE_COST * args.layerwise_steps + KL_COST * args.kl_steps)
    for kl_rate, plain_rate in zip(args.rates, reversed(args.rates), strict=True):
        settings = starting("layerwise", args.kl_steps, 2) | taught | {"optimizer.lr": kl_rate}
        metrics = train(args.binary, RECIPE / "kl.toml", work / f"kl-{kl_rate}", settings)
        yield f"KL at {kl_rate:g}", [layerwise[-1], *curve(metrics, start=layerwise[-1][0])]
        settings = starting("random", plain_steps, 2) | {"optimizer.lr": plain_rate}
        yield f"plain at {plain_rate:g}", curve(train(args.binary, plain, work / f"plain-{plain_rate}", settings))


def chart(curves: dict[str, Curve]) -> str:
    """Each loss's distance from the teacher's, over time."""
    teacher = curves["teacher"][0][1]
    curves = {name: points for name, points in curves.items() if name != "teacher"}
    end = max(seconds for points in curves.values() for seconds, _ in points)
    top = math.ceil(max(loss for points in curves.values() for _, loss in points) - teacher)
    parts = ['<text x="50" y="18">Validation loss less the teacher&#39;s</text>']
    parts.append('<text x="370" y="264" text-anchor="middle">seconds of training</text>')
    for tick in (0, 0.25, 0.5, 0.75, 1):
        parts.append(f'<path d="M50 {220 - 190 * tick:g}h640" stroke="#ddd"/>')
        parts.append(f'<text x="44" y="{224 - 190 * tick:g}" text-anchor="end">{top * tick:g}</text>')
        parts.append(f'<text x="{50 + 640 * tick:g}" y="247" text-anchor="middle">{end * tick:.1f}</text>')
    for index, (name, points) in enumerate(curves.items()):
        colour = ["#0072b2", "#d55e00", "#444444", "#e69f00", "#999999"][index % 5]
        path = " ".join(f"{50 + 640 * seconds / end:.1f},{220 - 190 * (loss - teacher) / top:.1f}" for seconds, loss in points)
        parts.append(f'<polyline points="{path}" fill="none" stroke="{colour}"/>')
        parts.append(f'<text x="560" y="{48 + 14 * index}" fill="{colour}">{name}</text>')
    return str(svg(parts))


def report(curves: dict[str, Curve]) -> bool:
    def best(kind: str) -> tuple[float, float]:
        return min((points[-1] for name, points in curves.items() if name.startswith(kind)), key=lambda end: end[1])

    teacher, converted = curves["teacher"][0][1], curves["layerwise"][0][1]
    (seconds, distilled), (plain_seconds, plain) = best("KL"), best("plain")
    closed = (converted - distilled) / (converted - teacher)
    print(f"Distillation closes {closed:.1%} of the gap in {seconds:g} s.")
    print(f"It ends at {distilled:.4f}, and plain training at {plain:.4f} after {plain_seconds:g} s.")
    return closed >= BOUND and distilled < plain and seconds <= plain_seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary", type=lambda path: str(Path(path).resolve()), help="the path of primus-rt")
    parser.add_argument("tokenizer", help="GPT-2's tokenizer.json, or its hub id")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--sources", type=Path, default=sysconfig.get_path("purelib"), help="default: %(default)s")
    parser.add_argument("--config", type=Path, default=HERE / "teacher.toml", help="the teacher's")
    parser.add_argument("--steps", type=int, default=650, help="the teacher's, of 16 sequences")
    parser.add_argument("--layerwise-steps", type=int, default=60)
    parser.add_argument("--kl-steps", type=int, default=120)
    parser.add_argument("--rates", type=float, nargs="+", default=[1e-3, 3e-3])
    parser.add_argument("--seq-len", type=int, default=SEQ_LEN)
    args = parser.parse_args()
    args.folder.mkdir(parents=True, exist_ok=True)
    curves = {}
    with TemporaryDirectory() as work:
        for name, points in measure(args, Path(work)):
            curves[name] = points
            print(f"{name}: " + ", ".join(f"{loss:.4f} at {seconds:g} s" for seconds, loss in points), flush=True)
            if name != "teacher":
                (args.folder / "distillation-curves.svg").write_text(chart(curves))
    sys.exit(0 if report(curves) else 1)


if __name__ == "__main__":
    main()
