"""Loads each folder's `adapter` with PEFT, and prints how far its logits are from `merged`'s and the base's, as JSON.

Usage: load_adapters.py FOLDER...
"""

import json
import sys
from importlib import import_module
from pathlib import Path

import torch
import transformers


@torch.no_grad()
def examine(folder: Path) -> dict[str, float]:
    auto = transformers.AutoModelForCausalLM
    base = auto.from_pretrained(json.loads((folder / "adapter/adapter_config.json").read_text())["base_model_name_or_path"],
                                experts_implementation="eager")
    ids = torch.arange(48)[None] ** 2 % base.config.vocab_size
    before = base(ids, use_cache=False).logits
    adapted = import_module("peft").PeftModel.from_pretrained(base, folder / "adapter")(ids, use_cache=False).logits
    merged = auto.from_pretrained(folder / "merged", experts_implementation="eager")(ids, use_cache=False).logits
    return {"from_merged": (adapted - merged).abs().max().item(), "from_base": (adapted - before).abs().max().item()}


if __name__ == "__main__":
    # Wherever FLA is installed, transformers takes its kernels, which need a GPU.
    sys.modules.setdefault("fla", None)  # type: ignore[arg-type]
    print(json.dumps([examine(Path(folder)) for folder in sys.argv[1:]]))
