#!/usr/bin/env python3
"""Rehearses the five jobs of docs/planning.md on this GPU, beside their plans. Run it in the repository's root.

    tools/rehearse/jobs.py BINARY [JOB]... [--set KEY=VALUE]... [--profile]

All figures are simulated. The exit status is 1 if a job exposes more than its limit, or its plan is over 10 % off.
"""

import argparse
import json
import subprocess
import sys
from dataclasses import dataclass
from typing import Any

PLAN_BOUND = 0.1
SHOWN_KERNELS = 12


@dataclass(frozen=True)
class Job:
    config: str
    ranks: int
    most_exposed: float
    settings: str = ""


JOBS = {
    "tp": Job(
        "configs/llama3-70b.toml",
        8,
        0.08,
        "model.layers=8 train.global_batch=4 train.micro_batch=1 train.recompute=none parallel={tp=8}",
    ),
    "zero": Job("configs/llama3-8b.toml", 64, 0.03),
    "ep-node": Job(
        "configs/qwen3-next-80b.toml",
        8,
        0.10,
        "model.layers=8 train.global_batch=16 train.micro_batch=1 train.recompute=full parallel={ep=8}",
    ),
    "ep-network": Job(
        "configs/deepseek-v3.toml",
        64,
        0.25,
        "model.layers=7 train.global_batch=256 train.micro_batch=1 train.precision=bf16 train.recompute=full"
        " parallel={ep=64}",
    ),
    "context": Job("tools/rehearse/gdn-hybrid-1m.toml", 256, 0.05),
}


def run(binary: str, command: str, arguments: list[str]) -> Any:
    finished = subprocess.run([binary, command, "--json", *arguments], capture_output=True, text=True, check=True)
    sys.stderr.writelines(line for line in finished.stderr.splitlines(keepends=True) if "warning" in line)
    return json.loads(finished.stdout)


def print_profile(figures: dict[str, Any]) -> None:
    for row in figures["collectives"]:
        waits = f"waited {row['waited_forward_ms']:7.2f} ms in forwards and {row['waited_elsewhere_ms']:7.2f} elsewhere"
        print(f"    {waits}, ran {row['running_ms']:8.2f}: {row['calls']:4} x {row['name']}")
    print(f"    kernels ran for {sum(row['ms'] for row in figures['kernels']):.1f} ms")
    for row in figures["kernels"][:SHOWN_KERNELS]:
        print(f"    {row['ms']:9.2f} ms {row['launches']:5} x {row['name']}")


def check(binary: str, name: str, settings: list[str], profile: bool) -> bool:
    job = JOBS[name]
    arguments = ["--config", job.config, "--ranks", str(job.ranks)]
    arguments += [word for setting in job.settings.split() + settings for word in ["--set", setting]]
    try:
        figures = run(binary, "rehearse", arguments + ["--profile"] * profile)
        planned = next(row for row in run(binary, "plan", [*arguments, "--no-search"]) if row["configured"])
    except subprocess.CalledProcessError as error:
        print(f"FAILED: {name}\n{error.stderr}", flush=True)
        return False
    plan_error = planned["step_s"] / figures["step_s"] - 1
    is_good = figures["exposed"] <= job.most_exposed and abs(plan_error) <= PLAN_BOUND
    times = f"{figures['step_s']:7.4f} {figures['compute_s']:9.4f} {figures['exposed']:7.1%} {job.most_exposed:5.0%}"
    plan = f"{planned['step_s']:9.4f} {plan_error:+6.1%}"
    rest = f"{figures['mfu'] or 0:5.1%} {figures['peak_memory_bytes'] / 2**30:5.1f}"
    print(f"{name:10} {times} {plan} {rest} {'ok  ' if is_good else 'MISS'} {figures['layout']}")
    if profile:
        print_profile(figures)
    sys.stdout.flush()
    return bool(is_good)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("binary")
    parser.add_argument("jobs", nargs="*", metavar="JOB", help=f"of {', '.join(JOBS)}; by default all")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    parser.add_argument("--profile", action="store_true", help="list the collectives and the slowest kernels")
    given = parser.parse_intermixed_args()
    if unknown := set(given.jobs) - set(JOBS):
        parser.error(f"there is no job {min(unknown)}")
    print("job         step_s compute_s exposed limit planned_s  error   MFU   GiB")
    misses = [name for name in given.jobs or JOBS if not check(given.binary, name, given.set, given.profile)]
    return 1 if misses else 0


if __name__ == "__main__":
    sys.exit(main())
