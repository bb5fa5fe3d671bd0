"""Times our step through the training command, on the batch that `steps.py` takes.

    ours.py BINARY MODEL[:lora][:PRECISION]... [--profile]

MODEL is as in steps.py. The weights are random and the data is mock. Each case prints one JSON line.
"""

import json
import statistics
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import model_cases

WARM_STEPS, STEPS = 3, 12


def slowest_kernels(trace: Path) -> dict[str, float]:
    """The milliseconds of each kernel of a traced step, the slowest first."""
    events = json.loads(trace.read_bytes())["traceEvents"]
    rows = {event["tid"] for event in events if event.get("args", {}).get("name") == "kernels"}
    totals: Counter[str] = Counter()
    for event in events:
        if event["ph"] == "X" and event["tid"] in rows:
            totals[event["name"]] += event["dur"]
    return {name: round(microseconds / 1e3, 1) for name, microseconds in totals.most_common(24)}


def config(case: str, profile: bool) -> str:
    name, *variants = case.split(":")
    path, _, batch = model_cases.load(name)
    precision = next((variant for variant in variants if variant != "lora"), "bf16")
    settings = {
        "model.from": str(path.resolve().parent), "model.init": "random", "data.train": "mock", "data.seq_len": batch["seq_len"],
        "optimizer.lr": 2e-4, "train.steps": 1000, "train.precision": precision, "train.micro_batch": batch["sequences"],
        "train.global_batch": batch["sequences"] * batch["micro_batches"], "output.trace": [STEPS + 1] * profile,
    } | ({"lora.rank": 16} if "lora" in variants else {})
    return "\n".join(f"{key} = {json.dumps(value)}" for key, value in settings.items())


def time_case(binary: str, case: str, folder: Path, profile: bool) -> dict[str, Any]:
    """The run is killed once it has taken its steps, which spares writing a checkpoint."""
    (folder / "run.toml").write_text(config(case, profile))
    run = folder / "runs" / "run"
    metrics = run / "metrics.jsonl"
    lines: list[str] = []
    with subprocess.Popen([binary, "--config", "run.toml"], cwd=folder, stderr=subprocess.PIPE, text=True) as process:
        while len(lines) < STEPS + 2 * profile:
            if process.poll() is not None:
                sys.exit(process.communicate()[1])
            time.sleep(0.05)
            lines = metrics.read_text().split("\n")[:-1] if metrics.exists() else []
        process.kill()
    steps = [json.loads(line) for line in lines[WARM_STEPS:STEPS]]
    row = {"case": case, "peak_memory_bytes": steps[-1]["peak_memory_bytes"], "loss": steps[-1]["loss"]}
    row |= {key: statistics.median(step.get(key) or 0 for step in steps) for key in ("tokens_per_s", "mfu")}
    return row | ({"slowest": slowest_kernels(next((run / "traces").iterdir()))} if profile else {})


if __name__ == "__main__":
    arguments = [argument for argument in sys.argv[1:] if argument != "--profile"]
    if len(arguments) < 2:
        sys.exit(__doc__)
    for argument in arguments[1:]:
        with TemporaryDirectory() as scratch:
            result = time_case(str(Path(arguments[0]).resolve()), argument, Path(scratch), "--profile" in sys.argv)
        print(json.dumps(result), flush=True)
