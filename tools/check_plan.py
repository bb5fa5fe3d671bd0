#!/usr/bin/env python3
"""Compares `primus-rt plan` with real runs on one GPU. Run it in the folder that holds configs/.

    tools/check_plan.py BINARY [--gpu h100] ['FILE KEY=VALUE ...']...

Each case trains for a few steps and is then killed. The exit status is 1 if a plan misses memory by more than 5 % or
the time of a step by more than 20 %.
"""

import argparse
import json
import shlex
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

MEMORY_BOUND, TIME_BOUND = 0.05, 0.2
WARM_UP_STEPS, STEPS = 2, 5
PATIENCE_S = 600

# The planner's constants were fitted on none of these.
CASES = [
    "configs/kda-1b.toml train.global_batch=8 train.micro_batch=4 train.recompute=full",
    "configs/mamba-hybrid-300m.toml train.global_batch=16 train.micro_batch=8 train.recompute=selective",
    "configs/kda-300m.toml train.global_batch=16 train.micro_batch=1 data.seq_len=1024",
    "configs/llama3-8b.toml model.layers=2 model.vocab_size=32000 data.seq_len=32768 train.global_batch=1",
    "configs/gdn-1b.toml train.global_batch=8 train.micro_batch=8 train.precision=fp8",
    "configs/llama2-7b.toml model.layers=2 train.global_batch=4 train.micro_batch=2",
    (
        "configs/kimi-linear-48b.toml model.layers=4 'model.pattern=[\"kda\", \"mla\"]' model.moe.experts=32"
        " model.vocab_size=32000 data.seq_len=8192 train.global_batch=2 train.micro_batch=2 train.recompute=full"
    ),
    "configs/kda-hybrid-1b.toml train.global_batch=2 train.micro_batch=2",
]
ONE_RANK = ["parallel={}"]


def options(settings: list[str]) -> list[str]:
    return [word for setting in settings for word in ["--set", setting]]


def planned(binary: str, gpu: str, arguments: list[str]) -> dict[str, Any]:
    command = [binary, "plan", "--json", "--gpu", gpu, *arguments]
    rows = json.loads(subprocess.run(command, capture_output=True, text=True, check=True).stdout)
    return next(row for row in rows if row["configured"])


def steps(metrics: Path) -> list[dict[str, Any]]:
    whole_lines = metrics.read_text().split("\n")[:-1] if metrics.exists() else []
    return [line for line in map(json.loads, whole_lines) if "tokens_per_s" in line]


def measured(binary: str, arguments: list[str]) -> tuple[int, float]:
    """The peak memory, and the median time of a step."""
    with tempfile.TemporaryDirectory() as folder, open(Path(folder, "log"), "w") as log:
        metrics, deadline = Path(folder, "run/metrics.jsonl"), time.monotonic() + PATIENCE_S
        own = [f"output.dir={folder}/run", "train.steps=1000000", "checkpoint.background=false"]
        command = [binary, *arguments, *options(own)]
        run = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
        try:
            while len(lines := steps(metrics)) < STEPS:
                if run.poll() is not None or time.monotonic() > deadline:
                    raise subprocess.CalledProcessError(1, command, stderr=Path(log.name).read_text())
                time.sleep(0.02)
        finally:
            run.kill()
            run.wait()
    speed = statistics.median(line["tokens_per_s"] for line in lines[WARM_UP_STEPS:])
    return lines[-1]["peak_memory_bytes"], lines[0]["tokens"] / speed


def check(binary: str, gpu: str, case: str) -> bool:
    config, *settings = shlex.split(case)
    arguments = ["--config", config, *options(ONE_RANK + settings)]
    try:
        row, (memory, seconds) = planned(binary, gpu, arguments), measured(binary, arguments)
    except subprocess.CalledProcessError as error:
        print(f"FAILED: {case}\n{error.stderr}", flush=True)
        return False
    memory_error, time_error = row["memory_bytes"] / memory - 1, row["step_s"] / seconds - 1
    is_near = abs(memory_error) <= MEMORY_BOUND and abs(time_error) <= TIME_BOUND
    of_memory = f"{row['memory_bytes'] / 2**30:7.2f} {memory / 2**30:8.2f} {memory_error:+6.1%}"
    of_time = f"{row['step_s'] * 1e3:8.1f} {seconds * 1e3:8.1f} {time_error:+6.1%}"
    print(f"{of_memory}  {of_time}  {'ok  ' if is_near else 'MISS'}  {case}", flush=True)
    return is_near


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("binary")
    parser.add_argument("cases", nargs="*", default=CASES)
    parser.add_argument("--gpu", default="h100")
    given = parser.parse_intermixed_args()
    print(f"{'GiB':^23}  {'ms a step':^24}\nplanned measured  error   planned measured  error")
    misses = [case for case in given.cases if not check(given.binary, given.gpu, case)]
    return 1 if misses else 0


if __name__ == "__main__":
    sys.exit(main())
