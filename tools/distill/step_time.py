"""Times a distillation step against the student's plain step plus the teacher's forward, which is an evaluation's.

Both models are the one of --config. Fails if the ratio is above 1.1.
"""

import argparse
import json
import random
import statistics
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

STEPS, WARM_UP, VALID_BATCHES = 16, 5, 20
BOUND = 1.1


def train(args: argparse.Namespace, run: Path, settings: list[str]) -> tuple[float, list[float]]:
    """Returns the median step in seconds, and the time from a step's line in the log to an evaluation's after it."""
    settings = [f"train.steps={STEPS}", "optimizer.name=adamw", "optimizer.warmup_steps=0", *settings, *args.set]
    command = [args.binary, "--config", args.config, *(f"--set={each}" for each in [f"output.dir={run}", *settings])]
    evaluations, log, last = [], [], time.perf_counter()
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as job:
        for line in job.stderr or []:
            now = time.perf_counter()
            if "validation loss" in line:
                evaluations.append(now - last)
            log.append(line)
            last = now
    if job.returncode:
        sys.exit("".join(log))
    steps = [row for row in map(json.loads, (run / "metrics.jsonl").read_text().splitlines()) if "tokens" in row]
    return steps[0]["tokens"] / statistics.median(row["tokens_per_s"] for row in steps[WARM_UP:]), evaluations


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary", help="primus-rt")
    parser.add_argument("--config", default=Path(__file__).with_name("teacher.toml"))
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="for every run")
    args = parser.parse_args()
    with TemporaryDirectory() as folder:
        work = Path(folder)
        (work / "text.txt").write_text(random.randbytes(1 << 20).hex())
        data = ["data.tokenizer=bytes", f"data.train={work / 'text.txt'}"]
        validation = [f"data.valid={work / 'text.txt'}", f"eval.batches={VALID_BATCHES}", f"eval.every={WARM_UP}"]
        student, evaluations = train(args, work / "teacher", data + validation)
        both, _ = train(args, work / "student", [*data, f"distill.teacher={work / 'teacher'}"])
    teacher = min(evaluations) / VALID_BATCHES
    ratio = both / (student + teacher)
    print(f"step {student * 1e3:.1f} ms, forward {teacher * 1e3:.1f} ms, distillation {both * 1e3:.1f} ms: {ratio:.3f}")
    sys.exit(0 if ratio <= BOUND else 1)


if __name__ == "__main__":
    main()
