"""Compares `primus-rt prepare` with transformers on the published chat templates that the package trl holds.

    python3 tools/check_chat_templates.py target/release/primus-rt ['qwen3*' ...]

The ids must be those of `apply_chat_template`. Where trl has a copy of a template with `{% generation %}` marks that
renders the same text, the targets are compared too. It needs transformers and trl, and no model.
"""

import importlib.util
import json
import re
import subprocess
import sys
import tempfile
from array import array
from collections import Counter
from itertools import groupby
from pathlib import Path
from typing import Any

from jinja2 import TemplateError
from tokenizers import Tokenizer
from transformers import PreTrainedTokenizerFast

FIXTURES = Path(__file__).parent.parent / "tests/fixtures/chat"
SPECIAL_TOKEN = re.compile(r"<\|[\w:]+\|?>|<\w+\|>|<｜[^｜]+｜>|\[/?[A-Z_]{4,}\]|</?think>|<\w+_of_\w+>")


def make_tokenizer(template: str, folder: Path) -> Any:
    """The fixtures' tokenizer, with the special tokens that `template` spells."""
    inner = Tokenizer.from_file(str(FIXTURES / "tokenizer.json"))
    inner.add_special_tokens(sorted(set(SPECIAL_TOKEN.findall(template))))
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=inner, bos_token="<s>", eos_token="</s>")
    tokenizer.chat_template = template
    tokenizer.save_pretrained(folder)
    return tokenizer


def replies(tokenizer: Any, ids: list[int], mask: list[int]) -> list[str]:
    """The runs of targets, without the white space around them, which trl's marks include."""
    runs = groupby(zip(ids, mask, strict=True), key=lambda pair: pair[1])
    return [tokenizer.decode([token for token, _ in run]).strip() for is_target, run in runs if is_target]


def core(reply: str) -> str:
    return re.sub(r"^(\s|</?think>)*|(?<=\|>)\s*</s>$", "", reply)


def compare(binary: str, path: Path, tokenizer: Any, row: dict[str, Any], folder: Path) -> tuple[str, str]:
    """How one conversation fares under one template, and the details."""

    def render(**options: Any) -> Any:
        try:
            return tokenizer.apply_chat_template(row["messages"], tools=row.get("tools"), **options)
        except (TemplateError, TypeError):
            return None

    want = render()
    if want is None:
        return "fails in transformers", ""
    for old in folder.glob("out.*"):
        old.unlink()
    (folder / "row.jsonl").write_text(json.dumps(row))
    command = [binary, "prepare", str(folder / "row.jsonl"), "--out", str(folder / "out"), "--tokenizer", str(folder)]
    finished = subprocess.run(command, capture_output=True, text=True, check=False)
    if finished.returncode != 0:
        return "REFUSED", finished.stderr.strip()
    ids = list(array("H", (folder / "out.bin").read_bytes()))
    targets = list((folder / "out.targets").read_bytes())
    if ids[:-1] == want["input_ids"] and targets[-1]:
        return "same ids, and the end of the last reply", ""
    if ids != want["input_ids"]:
        return "OTHER IDS", f"{tokenizer.decode(ids)!r}, not {tokenizer.decode(want['input_ids'])!r}"
    marked_path = path.with_stem(f"{path.stem}_training")
    marked = marked_path.exists() and render(chat_template=marked_path.read_text(), return_assistant_tokens_mask=True)
    if not marked or marked["input_ids"] != ids:
        return "same ids", ""
    ours = replies(tokenizer, ids, targets)
    theirs = replies(tokenizer, ids, marked["assistant_masks"])
    if ours == theirs:
        return "same ids and targets", ""
    # trl leaves out the start of the thinking where the generation prompt has it, and counts an end-of-text token.
    if [core(reply) for reply in ours] == [core(reply) for reply in theirs]:
        return "same ids, and targets but for those tokens", ""
    return "OTHER TARGETS", f"{ours}, not {theirs}"


def main() -> None:
    binary, *patterns = sys.argv[1:]
    trl = importlib.util.find_spec("trl")
    if trl is None or trl.origin is None:
        sys.exit("install trl, which holds the templates")
    templates = Path(trl.origin).parent / "chat_templates"
    paths = {path for pattern in patterns or ["*"] for path in templates.glob(f"{pattern}.jinja")}
    rows = [json.loads(line) for line in (FIXTURES / "rows.jsonl").read_text().splitlines()]
    # Many templates take one call at a time, and no null content.
    question, calls, result, _, answer = rows[2]["messages"]
    one_call = {**calls, "content": "", "tool_calls": calls["tool_calls"][:1]}
    rows.append({**rows[2], "messages": [question, one_call, result, answer]})
    counts: Counter[str] = Counter()
    for path in sorted(path for path in paths if not path.stem.endswith("_training")):
        with tempfile.TemporaryDirectory() as folder:
            tokenizer = make_tokenizer(path.read_text(), Path(folder))
            for number, row in enumerate(rows, 1):
                outcome, details = compare(binary, path, tokenizer, row, Path(folder))
                counts[outcome] += 1
                if details:
                    print(f"{path.stem}, conversation {number}: {outcome}: {details}")
    print(dict(counts))
    sys.exit(not counts or any(outcome.isupper() for outcome in counts))


if __name__ == "__main__":
    main()
