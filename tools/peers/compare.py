"""Times our cases beside the peers' on this host, and writes a table and a chart of the ratios.

    compare.py BINARY FOLDER CASE...

A case is one of `primus-rt bench`, a name in models/, or the path of any config.json.
One such as gdn-1b:fp8 is compared with the peers' gdn-1b, in bf16, and llama-1b:lora:fp8 with llama-1b:lora.
A model goes through our training command, and the other cases through `bench`. The peers do not run the data of :packed and
:long, so those are compared with our own plain case, which must be named too. FOLDER gets speed.md and speed.svg,
which are rewritten as each result comes. A case that fails is left out, and the status is then 1.
Run `bench.py warm` and `steps.py warm` first: see docs/performance.md.
"""

import json
import os
import platform
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from html import escape
from importlib import metadata
from pathlib import Path
from typing import Any

import bench
import model_cases

# What an H100 sustains in a bf16 GEMM and in a copy, as `bench.py run ceilings` measures it.
FLOPS_PER_S, BYTES_PER_S = 710e12, 3.03e12
CHUNK = 64
STEPS_SCRIPT, OURS_SCRIPT = (Path(__file__).with_name(name) for name in ("steps.py", "ours.py"))
# Peers that beat FLA on a case.
FASTER_PEERS = {"gdn-128": "flashqla", "gdn-long": "flashqla", "kda-128": "cudnn"}
# Variants that change the data, and so the work.
OTHER_DATA = (":packed", ":long")
PACKAGES = ("torch", "transformers", "triton", "flash-linear-attention", "flash-qla", "nvidia-cudnn-cu13",
            "nvidia-cudnn-frontend")

Row = dict[str, Any]


@dataclass
class Result:
    case: str
    ours: str
    peer: str
    ratio: float
    share_of_limit: float | None
    memory: str = ""


def output(*command: str) -> str:
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def least_ms(case: str) -> float:
    """The time that a kernel case's FLOPs or its bytes would take alone, forward and backward, whichever is longer."""
    if case in bench.ATTENTION:
        batch, tokens, heads, _, key_dim, value_dim = bench.ATTENTION[case]
        # Seven GEMMs over the causal half: two forward and five backward.
        return batch * heads * tokens**2 * (4 * key_dim + 3 * value_dim) / FLOPS_PER_S * 1e3
    batch, tokens, key_heads, heads, key_dim, value_dim = bench.DELTA_RULE[case]
    flops = 3 * heads * (6 * key_dim * value_dim + 4 * CHUNK * (key_dim + value_dim))
    gates = heads * (1 + (key_dim if case.startswith("kda") else 1))
    inputs = 2 * (2 * key_heads * key_dim + heads * value_dim) + 4 * gates
    # Inputs are read in each pass and get a gradient; the output is written, and its gradient read.
    moved = 3 * inputs + 4 * heads * value_dim
    return batch * tokens * max(flops / FLOPS_PER_S, moved / BYTES_PER_S) * 1e3


def peer_ms(row: Row) -> float:
    """Python's overhead lengthens the time between events, and the profiler that of some kernels. So the lesser counts."""
    return min(row["forward_backward_ms"], row["forward_backward_gpu_ms"])


def peer_tokens_per_s(row: Row) -> float:
    """By the lesser of a step's time and the sum of its kernels', since CUDA graphs could close the gaps between them."""
    return row["tokens_per_s"] * max(1.0, row["step_ms"] / row["step_gpu_ms"] if "step_gpu_ms" in row else 1.0)


def compare(ours: Row, peers: list[Row]) -> Result:
    """Against the fastest peer."""
    case = ours["case"]
    if "tokens_per_s" in ours:
        peer = max(peers, key=peer_tokens_per_s)
        mine, theirs = ours["tokens_per_s"], peer_tokens_per_s(peer)
        memory = f"{ours['peak_memory_bytes'] / 2**30:.1f} / {peer['peak_gib']:.1f}" if "peak_gib" in peer else ""
        return Result(case, f"{mine:,.0f} tokens/s", f"{peer['peer']} {theirs:,.0f}", mine / theirs, ours["mfu"], memory)
    peer = min(peers, key=peer_ms)
    mine, theirs = ours["forward_backward_ms"], peer_ms(peer)
    return Result(case, f"{mine:.3g} ms", f"{peer['peer']} {theirs:.3g}", theirs / mine, least_ms(case) / mine)


def compare_all(ours: list[Row], peers: list[Row]) -> list[Result]:
    """Of the cases that have both sides."""
    own = [dict(row, peer="our plain case", peak_gib=row.get("peak_memory_bytes", 0) / 2**30) for row in ours]
    results = []
    for row in ours:
        others = own if row["case"].endswith(OTHER_DATA) else peers
        if matching := [other for other in others if other["case"] == recipe(row["case"])]:
            results.append(compare(row, matching))
    return results


def setting(binary: str, cases: list[str]) -> str:
    if cases == ["cpu"]:
        hardware = f"{os.cpu_count()} {platform.machine()} cores"
    else:
        card = output("nvidia-smi", "--id=0", "--query-gpu=name,driver_version", "--format=csv,noheader")
        hardware = card.strip().replace(", ", ", driver ")
    packages = [f"{name} {metadata.version(name)}" for name in PACKAGES if any(metadata.distributions(name=name))]
    return ", ".join([hardware, output(binary, "--version").strip(), *packages])


def table(results: list[Result]) -> str:
    lines = ["| Case | Ours | Against | Ratio | Share of the limit | Peak GiB, ours / theirs |", "| --- " * 6 + "|"]
    for result in results:
        share = "" if result.share_of_limit is None else f"{100 * result.share_of_limit:.0f} %"
        lines.append(f"| `{result.case}` | {result.ours} | {result.peer} | {result.ratio:.2f} | {share} | {result.memory} |")
    return "\n".join(lines)


def chart(results: list[Result]) -> str:
    """A bar for each ratio, and a line at the peer's speed."""
    left, row = 200, 22
    unit, bottom = 340 / max([1.0, *(result.ratio for result in results)]), row * len(results) + 8
    shapes = [f'<rect width="600" height="{bottom + 24}" fill="white"/>']
    for index, result in enumerate(results):
        top, width = 8 + row * index, unit * result.ratio
        shapes += [
            f'<text x="{left - 8}" y="{top + 14}" text-anchor="end">{escape(result.case)}</text>',
            f'<rect x="{left}" y="{top}" width="{width:.0f}" height="16" fill="#2563eb"/>',
            f'<text x="{left + max(width, unit) + 6:.0f}" y="{top + 14}">{result.ratio:.2f}×</text>',
        ]
    shapes += [
        f'<path d="M{left + unit:.0f} 2V{bottom}" stroke="black" stroke-dasharray="4 3"/>',
        f'<text x="{left + unit:.0f}" y="{bottom + 16}" text-anchor="middle">the peer</text>',
    ]
    size = f'width="600" height="{bottom + 24}" font-family="sans-serif" font-size="13"'
    return "\n".join([f'<svg xmlns="http://www.w3.org/2000/svg" {size}>', *shapes, "</svg>"])


def recipe(case: str) -> str:
    """The peers' case: that without the variants which only we run."""
    name, *variants = case.split(":")
    return f"{name}:lora" if "lora" in variants else name


def is_model(case: str) -> bool:
    return model_cases.find(case.partition(":")[0]) is not None


def peer_commands(cases: list[str]) -> list[list[str]]:
    """The commands that time the fastest peers. Each compiled model has a process, which leaves no memory behind."""
    recipes = list(dict.fromkeys(map(recipe, cases)))
    models = [name for name in recipes if is_model(name)]
    others = [f"{name}:{FASTER_PEERS[name]}" if name in FASTER_PEERS else name for name in recipes if name not in models]
    commands = [[sys.executable, str(STEPS_SCRIPT), "run", name] for name in models]
    return commands + ([[sys.executable, bench.__file__, "run", *others]] if others else [])


def rows_of(*command: str) -> Iterator[Row]:
    """Shows each line as it comes, since the peers take minutes. A command that fails says why itself."""
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        for line in process.stdout or []:
            print(line, end="", flush=True)
            if line.startswith(('{"case"', '[{"case"')):
                rows = json.loads(line)
                yield from rows if isinstance(rows, list) else [rows]


def step_command(binary: str, case: str) -> list[str]:
    return [sys.executable, str(OURS_SCRIPT), binary, case] if is_model(case) else [binary, "bench", "--json", case]


def time_ours(binary: str, cases: list[str]) -> list[Row]:
    """A step may not fit the card, so each has its own process."""
    kernels = [case for case in cases if case in bench.DELTA_RULE | bench.ATTENTION]
    steps = [case for case in cases if case not in kernels]
    rows = [row | {"case": case} for case in steps for row in rows_of(*step_command(binary, case))]
    return rows + (list(rows_of(binary, "bench", "--json", *kernels)) if kernels else [])


def main(binary: str, folder: Path, cases: list[str]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    footer, ours = setting(binary, cases), time_ours(binary, cases)
    peers: list[Row] = []
    results: list[Result] = []
    for peer in (row for command in peer_commands(cases) for row in rows_of(*command)):
        peers.append(peer)
        results = compare_all(ours, peers)
        beside_peers = [result for result in results if not result.case.endswith(OTHER_DATA)]
        (folder / "speed.md").write_text(f"{table(results)}\n\n{footer}.\n", encoding="utf-8")
        (folder / "speed.svg").write_text(chart(beside_peers) + "\n", encoding="utf-8")
    print(table(results), footer, sep="\n\n")
    if missing := set(cases) - {result.case for result in results}:
        sys.exit(f"no ratio for {', '.join(sorted(missing))}: one side failed, or has no such case")


if __name__ == "__main__":
    if len(sys.argv) < 4:
        sys.exit(__doc__)
    main(sys.argv[1], Path(sys.argv[2]), sys.argv[3:])
