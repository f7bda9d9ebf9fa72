"""The files that Hugging Face saves beside a model."""

import json
from pathlib import Path
from typing import Any

from ...errors import DataError, one_line


def find(folder: Path | None, name: str) -> Path | None:
    """In the model's folder or, where that is called `onnx`, in the one above."""
    places = [folder, *[folder.resolve().parent] * (folder.resolve().name.lower() == "onnx")] if folder else []
    return next((place / name for place in places if (place / name).is_file()), None)


def text_settings(tokenizer_folder: Path | None, model_folder: Path | None) -> dict[str, Any]:
    """Those of config.json and tokenizer_config.json together, each from beside the tokenizer or else the model."""
    found: dict[str, Any] = {}
    for name in ("config.json", "tokenizer_config.json"):
        found |= settings(find(tokenizer_folder, name) or find(model_folder, name))
    return found


def settings(path: Path | None) -> dict[str, Any]:
    try:
        found = json.loads(path.read_bytes()) if path else {}
    except OSError as error:
        raise DataError(f"cannot read '{path}': {error.strerror}") from error
    except ValueError as error:
        raise DataError(f"'{path}' is not JSON ({one_line(error)}); repair or move it") from error
    if not isinstance(found, dict):
        raise DataError(f"'{path}' holds no JSON object; repair or move it")
    return found
