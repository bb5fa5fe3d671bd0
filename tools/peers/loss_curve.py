"""Trains one model in FLA and in primus-rt, from the same weights and batches, and compares the losses.

    loss_curve.py gdn|kda TEXT_FILE PRIMUS_RT_BINARY

Prints one JSON line, and fails unless the means of the last 20 losses are within 1 %. Needs a GPU.
"""

import json
import os
import statistics
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

STEPS, BATCH, SEQ_LEN, LAST = 200, 8, 512, 20
LR, WARMUP_STEPS, WEIGHT_DECAY = 5e-4, 20, 0.1
END_OF_TEXT = 256
# Four blocks of the 300M recipes, over bytes.
SIZES = {
    "vocab_size": 257,
    "hidden_size": 1024,
    "intermediate_size": 4096,
    "num_hidden_layers": 4,
    "tie_word_embeddings": True,
}
HEADS: dict[str, dict[str, Any]] = {
    "gdn": {"num_heads": 4, "num_v_heads": 8, "head_dim": 64, "expand_v": 1.0},
    "kda": {"num_heads": 8, "head_dim": 32, "expand_v": 2.0},
}
RUN = f"""
[data]
tokenizer = "bytes"
seq_len = {SEQ_LEN}
shuffle = false

[train]
steps = {STEPS}
global_batch = {BATCH}
device = "cuda"

[optimizer]
lr = {LR}
schedule = "constant"
warmup_steps = {WARMUP_STEPS}
weight_decay = {WEIGHT_DECAY}
"""


def train_in_fla(kind: str, text: Path, start: Path) -> list[float]:
    """A bf16 model with f32 master weights, as in bench.py. Saves its starting weights in `start`."""
    import torch
    from fla.models import GatedDeltaNetConfig, GatedDeltaNetForCausalLM, KDAConfig, KDAForCausalLM

    config_type, model_type = (
        (KDAConfig, KDAForCausalLM) if kind == "kda" else (GatedDeltaNetConfig, GatedDeltaNetForCausalLM)
    )
    torch.manual_seed(0)
    model = model_type(config_type(use_cache=False, **SIZES, **HEADS[kind]))
    model.save_pretrained(start)
    masters = [p.detach().cuda() for p in model.parameters()]
    weights = list(model.cuda().bfloat16().train().parameters())
    groups = [
        {"params": [m for m in masters if (m.ndim >= 2) == decays], "weight_decay": WEIGHT_DECAY * decays}
        for decays in (True, False)
    ]
    optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.95), fused=True)
    tokens = torch.tensor([*text.read_bytes(), END_OF_TEXT], device="cuda")
    if len(tokens) <= STEPS * BATCH * SEQ_LEN:
        sys.exit(f"{text} must have more than {STEPS * BATCH * SEQ_LEN} bytes")

    losses = []
    for step in range(STEPS):
        window = tokens[step * BATCH * SEQ_LEN : (step + 1) * BATCH * SEQ_LEN + 1]
        logits = model.lm_head(model.model(input_ids=window[:-1].view(BATCH, SEQ_LEN))[0])
        loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1).float(), window[1:])
        loss.backward()
        with torch.no_grad():
            for master, weight in zip(masters, weights, strict=True):
                master.grad = weight.grad.float()
            torch.nn.utils.clip_grad_norm_(masters, 1.0)
            for group in optimizer.param_groups:
                group["lr"] = LR * min(1, (step + 1) / WARMUP_STEPS)
            optimizer.step()
            torch._foreach_copy_(weights, masters)
        model.zero_grad()
        losses.append(loss.item())
    return losses


def train_in_primus_rt(binary: str, text: Path, start: Path, folder: Path) -> list[float]:
    (folder / "run.toml").write_text(RUN)
    paths = {"model.from": start, "data.train": text, "output.dir": folder / "out"}
    settings = [f"--set={key}={json.dumps(str(path), ensure_ascii=False)}" for key, path in paths.items()]
    subprocess.run([binary, "--config", folder / "run.toml", *settings], check=True)
    lines = (folder / "out/metrics.jsonl").read_text().splitlines()
    return [json.loads(line)["loss"] for line in lines]


def main(kind: str, text: Path, binary: str) -> None:
    os.environ |= {"FLA_FLASH_QLA": "0", "FLA_TILELANG": "0" if kind == "kda" else "1"}
    with TemporaryDirectory() as name:
        folder = Path(name)
        curves = {"fla": train_in_fla(kind, text, folder / "start")}
        curves["primus-rt"] = train_in_primus_rt(binary, text, folder / "start", folder)
    last = {name: statistics.mean(losses[-LAST:]) for name, losses in curves.items()}
    first = {name: losses[0] for name, losses in curves.items()}
    difference = last["primus-rt"] / last["fla"] - 1
    print(json.dumps({"case": kind, "first_loss": first, "mean_of_last": last, "difference": difference}))
    sys.exit(0 if abs(difference) <= 0.01 else 1)


if __name__ == "__main__":
    if len(sys.argv) != 4 or sys.argv[1] not in HEADS:
        sys.exit(__doc__)
    main(sys.argv[1], Path(sys.argv[2]), sys.argv[3])
