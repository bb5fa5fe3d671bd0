"""Loads exported folders with their own libraries, and prints what each makes of a text as a JSON list.

Usage: load_exports.py TEXT FOLDER...
"""

import json
import sys
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
import transformers

NEW_TOKENS = 8
PROMPT = "The square of 151 is 22801, and the"


def load(folder: Path) -> tuple[Any, dict[str, Any]]:
    config = json.loads((folder / "config.json").read_text())
    if config["model_type"] in ("gated_deltanet", "kda"):
        sys.path.append(str(Path(__file__).parents[1] / "fixtures"))
        import_module("fla_cpu").install()
    else:
        # Wherever FLA is installed, transformers takes its kernels, which need a GPU.
        sys.modules.setdefault("fla", None)  # type: ignore[arg-type]
    auto = transformers.AutoModelForImageTextToText if "vision_config" in config else transformers.AutoModelForCausalLM
    return auto.from_pretrained(folder, dtype=torch.float32, trust_remote_code=True, output_loading_info=True)


def check_cached_generation(model: Any, ids: torch.Tensor) -> None:
    """Each row of a batch with padding in front must go on as it does alone and without a cache."""
    prompts, mask = ids[:, :40].repeat(2, 1), torch.ones(2, 40, dtype=torch.long)
    mask[1, :7] = 0
    options = {"max_new_tokens": NEW_TOKENS, "min_new_tokens": NEW_TOKENS, "do_sample": False, "pad_token_id": 0}
    result = model.generate(prompts, attention_mask=mask, output_logits=True, return_dict_in_generate=True, **options)
    for row, start in enumerate([0, 7]):
        alone = model(result.sequences[row : row + 1, start:-1]).logits[0, -NEW_TOKENS:]
        torch.testing.assert_close(torch.stack(result.logits)[:, row], alone, atol=2e-4, rtol=0)
    beams = [model.generate(prompts[:1], num_beams=3, use_cache=cached, **options) for cached in (True, False)]
    assert torch.equal(*beams)


def greedy_text(model: Any, tokenizer: Any) -> str:
    """PROMPT and its likeliest continuation."""
    ids = torch.tensor([tokenizer(PROMPT).input_ids])
    for _ in range(NEW_TOKENS):
        token = model(ids, use_cache=False).logits[:, -1:].argmax(-1)
        if token == tokenizer.eos_token_id:
            break
        ids = torch.cat([ids, token], 1)
    return tokenizer.decode(ids[0])


@torch.no_grad()
def examine(folder: Path, text: str) -> dict[str, Any]:
    model, loading = load(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=True)
    ids = torch.tensor([[*tokenizer(text).input_ids, tokenizer.eos_token_id]])
    logits = model(ids[:, :-1], use_cache=False).logits[0]
    if model.config.model_type == "primus_rt":
        check_cached_generation(model, ids)
    message = [{"role": "user", "content": "hi"}]
    return {
        "class": type(model).__name__,
        "faults": sorted(f"{kind}: {fault}" for kind, faults in loading.items() for fault in faults),
        "loss": torch.nn.functional.cross_entropy(logits, ids[0, 1:]).item(),
        "targets": len(logits),
        "prompt": PROMPT,
        "greedy": greedy_text(model, tokenizer),
        "chat": tokenizer.chat_template and tokenizer.apply_chat_template(message, tokenize=False),
    }


if __name__ == "__main__":
    print(json.dumps([examine(Path(folder), Path(sys.argv[1]).read_text()) for folder in sys.argv[2:]]))
