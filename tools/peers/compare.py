"""Times our cases beside the peers' on this host, and writes a table and a chart of the ratios.

    compare.py BINARY FOLDER CASE...

A case such as gdn-1b:fp8 is compared with the peers' gdn-1b. FOLDER gets speed.md and speed.svg.
Run `bench.py warm` first: see docs/performance.md.
"""

import json
import os
import platform
import subprocess
import sys
from dataclasses import dataclass
from html import escape
from importlib import metadata
from pathlib import Path
from typing import Any

import bench

# What an H100 sustains in a bf16 product and in a copy, as `bench.py run ceilings` measures it.
FLOPS_PER_S, BYTES_PER_S = 710e12, 3.03e12
CHUNK = 64
# Peers that beat FLA on a case.
FASTER_PEERS = {"gdn-128": "flashqla", "gdn-long": "flashqla", "kda-128": "cudnn"}
PACKAGES = ("torch", "transformers", "triton", "flash-linear-attention", "flash-qla", "nvidia-cudnn-cu13",
            "nvidia-cudnn-frontend")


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
        # Seven products over the causal half: two forward and five backward.
        return batch * heads * tokens**2 * (4 * key_dim + 3 * value_dim) / FLOPS_PER_S * 1e3
    batch, tokens, key_heads, heads, key_dim, value_dim = bench.DELTA_RULE[case]
    flops = 3 * heads * (6 * key_dim * value_dim + 4 * CHUNK * (key_dim + value_dim))
    gates = heads * (1 + (key_dim if case.startswith("kda") else 1))
    inputs = 2 * (2 * key_heads * key_dim + heads * value_dim) + 4 * gates
    # Inputs are read in each pass and get a gradient; the output is written, and its gradient read.
    moved = 3 * inputs + 4 * heads * value_dim
    return batch * tokens * max(flops / FLOPS_PER_S, moved / BYTES_PER_S) * 1e3


def compare(ours: dict[str, Any], peers: list[dict[str, Any]]) -> Result:
    """Against the fastest peer."""
    case = ours["case"]
    if "tokens_per_s" in ours:
        peer = max(peers, key=lambda row: row["tokens_per_s"])
        mine, theirs = ours["tokens_per_s"], peer["tokens_per_s"]
        memory = f"{ours['peak_memory_bytes'] / 2**30:.1f} / {peer['peak_gib']:.1f}" if "peak_gib" in peer else ""
        return Result(case, f"{mine:,.0f} tokens/s", f"{peer['peer']} {theirs:,.0f}", mine / theirs, ours["mfu"], memory)
    peer = min(peers, key=lambda row: row["forward_backward_gpu_ms"])
    mine, theirs = ours["forward_backward_ms"], peer["forward_backward_gpu_ms"]
    return Result(case, f"{mine:.3g} ms", f"{peer['peer']} {theirs:.3g}", theirs / mine, least_ms(case) / mine)


def setting(binary: str, cases: list[str]) -> str:
    if cases == ["cpu"]:
        hardware = f"{os.cpu_count()} {platform.machine()} cores"
    else:
        card = output("nvidia-smi", "--id=0", "--query-gpu=name,driver_version", "--format=csv,noheader")
        hardware = card.strip().replace(", ", ", driver ")
    installed = {package.name.lower().replace("_", "-"): package.version for package in metadata.distributions()}
    packages = [f"{name} {installed[name]}" for name in PACKAGES if name in installed]
    return ", ".join([hardware, output(binary, "--version").strip(), *packages])


def table(results: list[Result]) -> str:
    lines = ["| Case | Ours | Fastest peer | Ratio | Share of the limit | Peak GiB, ours / peer's |", "| --- " * 6 + "|"]
    for result in results:
        share = "" if result.share_of_limit is None else f"{100 * result.share_of_limit:.0f} %"
        lines.append(f"| `{result.case}` | {result.ours} | {result.peer} | {result.ratio:.2f} | {share} | {result.memory} |")
    return "\n".join(lines)


def chart(results: list[Result]) -> str:
    """A bar for each ratio, and a line at the peer's speed."""
    left, row = 150, 22
    unit, bottom = 390 / max(1.0, *(result.ratio for result in results)), row * len(results) + 8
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
        f'<text x="{left + unit:.0f}" y="{bottom + 16}" text-anchor="middle">the fastest peer</text>',
    ]
    size = f'width="600" height="{bottom + 24}" font-family="sans-serif" font-size="13"'
    return "\n".join([f'<svg xmlns="http://www.w3.org/2000/svg" {size}>', *shapes, "</svg>"])


def recipe(case: str) -> str:
    return case.partition(":")[0]


def peers_of(cases: list[str]) -> list[str]:
    """The names in bench.py of the fastest peers."""
    return [f"{name}:{FASTER_PEERS[name]}" if name in FASTER_PEERS else name for name in dict.fromkeys(map(recipe, cases))]


def lines_of(*command: str) -> list[str]:
    """Shows each as it comes, since the peers take minutes."""
    lines = []
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        for line in process.stdout or []:
            print(line, end="", flush=True)
            lines.append(line)
    if process.returncode:
        sys.exit(f"{command[1]} failed with status {process.returncode}")
    return lines


def main(binary: str, folder: Path, cases: list[str]) -> None:
    ours = json.loads("".join(lines_of(binary, "bench", "--json", *cases)))
    lines = lines_of(sys.executable, bench.__file__, "run", *peers_of(cases))
    peers = [json.loads(line) for line in lines if line.startswith("{")]
    results = [compare(row, [peer for peer in peers if peer["case"] == recipe(row["case"])]) for row in ours]
    page = f"{table(results)}\n\n{setting(binary, cases)}.\n"
    print(page)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "speed.md").write_text(page, encoding="utf-8")
    (folder / "speed.svg").write_text(chart(results) + "\n", encoding="utf-8")


if __name__ == "__main__":
    if len(sys.argv) < 4:
        sys.exit(__doc__)
    main(sys.argv[1], Path(sys.argv[2]), sys.argv[3:])
