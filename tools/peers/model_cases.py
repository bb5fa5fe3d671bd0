"""The cases that are a Hugging Face config.json: those in models/, and any other by its path."""

import json
from pathlib import Path
from typing import Any

FOLDER = Path(__file__).parent / "models"
DEFAULT_BATCH = {"sequences": 4, "seq_len": 2048, "micro_batches": 1}


def find(name: str) -> Path | None:
    """The config.json that `name` stands for, if it is a model."""
    candidates = [FOLDER / name / "config.json", Path(name) / "config.json", Path(name)]
    return next((path for path in candidates if path.name == "config.json" and path.is_file()), None)


def load(name: str) -> tuple[Path, dict[str, Any], dict[str, int]]:
    """The model's config.json, its settings and its batch."""
    path = find(name)
    if path is None:
        raise SystemExit(f"{name} is neither in {FOLDER} nor a config.json or its folder")
    settings = json.loads(path.read_bytes())
    batch = DEFAULT_BATCH | settings.pop("bench", {})
    return path, settings, batch
