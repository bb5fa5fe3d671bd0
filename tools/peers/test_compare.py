"""Runs compare.py against stand-ins for our binary and for the peers."""

import contextlib
import io
import json
import sys
import tempfile
import tomllib
import unittest
from pathlib import Path
from unittest import mock

import bench
import compare
import ours

STEP = {"mfu": 0.5, "peak_memory_bytes": 40 << 30}
OURS = {
    "gdn-300m": {"tokens_per_s": 300.0, **STEP},
    "gdn-300m:fp8": {"tokens_per_s": 400.0, **STEP},
    "gdn-300m:packed": {"tokens_per_s": 291.0, **STEP},
    "kda-1b": {"tokens_per_s": 80.0, **STEP},
    "attn-mla": {"forward_backward_ms": 36.0},
}
PEERS = [
    {"case": "gdn-300m", "peer": "fla", "tokens_per_s": 200, "peak_gib": 45.6},
    {"case": "attn-mla", "peer": "cudnn", "forward_backward_ms": 37.8, "forward_backward_gpu_ms": 43.1},
    {"case": "attn-mla", "peer": "flash-2", "forward_backward_ms": 60.0, "forward_backward_gpu_ms": 40.0},
]


class Compare(unittest.TestCase):
    def test_each_case_meets_its_own_baseline_and_failures_lose_no_other(self) -> None:
        folder = Path(self.enterContext(tempfile.TemporaryDirectory()))
        binary, peers = folder / "ours", folder / "peers.py"
        binary.write_text(f"#!{sys.executable}\nimport json, sys\nsys.stderr = None\n"
                          f"print(json.dumps([dict(case=case, **{OURS}[case]) for case in sys.argv[3:]]))")
        binary.chmod(0o755)
        peers.write_text("".join(f"print({json.dumps(row)!r})\n" for row in PEERS) + "raise SystemExit(1)")
        self.enterContext(mock.patch.object(bench, "__file__", str(peers)))
        self.enterContext(mock.patch.object(compare, "output", return_value="card"))
        self.enterContext(contextlib.redirect_stdout(io.StringIO()))

        with self.assertRaisesRegex(SystemExit, "no ratio for gdn-1b, kda-1b:"):
            compare.main(str(binary), folder, ["gdn-1b", *OURS])
        rows = [line.split(" | ") for line in (folder / "speed.md").read_text().splitlines() if "`" in line]
        self.assertEqual([row[2:4] for row in rows],
                         [["fla 200", "1.50"], ["fla 200", "2.00"], ["our plain case 300", "0.97"], ["cudnn 37.8", "1.05"]])
        self.assertNotIn("packed", (folder / "speed.svg").read_text(encoding="utf-8"))

    def test_a_model_is_timed_at_its_own_batch_against_the_sum_of_the_peers_kernels(self) -> None:
        config = tomllib.loads(ours.config("llama-1b:lora:fp8", profile=False))
        self.assertTrue(config["model"]["from"].endswith("models/llama-1b"), config)
        self.assertEqual(config["train"], {"steps": 1000, "precision": "fp8", "micro_batch": 4, "global_batch": 8})
        self.assertEqual([config["data"]["seq_len"], config["lora"]["rank"]], [4096, 16])
        self.assertEqual(compare.recipe("llama-1b:lora:fp8"), "llama-1b:lora")
        commands = compare.peer_commands(["llama-1b", "llama-1b:fp8", "gdn-128"])
        self.assertEqual([command[2:] for command in commands], [["run", "llama-1b"], ["run", "gdn-128:flashqla"]])
        peer = {"peer": "compiled PyTorch", "tokens_per_s": 100, "step_ms": 30.0, "step_gpu_ms": 20.0}
        self.assertEqual(compare.compare({"case": "llama-1b", "tokens_per_s": 300, **STEP}, [peer]).ratio, 2.0)

    def test_a_peer_that_fails_is_reported(self) -> None:
        self.enterContext(mock.patch.dict(bench.CASES, broken=lambda: 1 / 0, fine=lambda: None))
        with contextlib.redirect_stderr(io.StringIO()) as errors:
            self.assertEqual([bench.succeeds("broken"), bench.succeeds("fine")], [False, True])
        self.assertIn("ZeroDivisionError", errors.getvalue())
