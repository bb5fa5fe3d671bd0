"""Prints transformers' mean loss and number of targets for a ChatML model on a file of conversations, one at a time."""

import json
import sys
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

name, path = sys.argv[1:]
tokenizer: Any = AutoTokenizer.from_pretrained(name)
model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
total = 0.0
targets = 0
for line in Path(path).read_text().splitlines():
    messages = json.loads(line)["messages"]
    ids = torch.tensor(tokenizer.apply_chat_template(messages)["input_ids"])
    labels = torch.full_like(ids, -100)
    for index, message in enumerate(messages):
        if message["role"] == "assistant":
            start = len(tokenizer.apply_chat_template(messages[:index], add_generation_prompt=True)["input_ids"])
            # The line end after the turn's last token is no target.
            end = len(tokenizer.apply_chat_template(messages[: index + 1])["input_ids"]) - 1
            # A reply that starts with white space shares a token with its header.
            text = tokenizer.apply_chat_template(messages[:index], add_generation_prompt=True, tokenize=False)
            start -= tokenizer.decode(ids[:start]) != text
            labels[start:end] = ids[start:end]
    count = int((labels != -100).sum())
    with torch.no_grad():
        total += float(model(ids[None], labels=labels[None]).loss) * count
    targets += count
print(json.dumps({"loss": total / targets, "targets": targets}))
