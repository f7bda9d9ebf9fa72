"""Finds and reads sidecar files: the JSON files, such as config.json, that Hugging Face saves along with a model."""

import json
from pathlib import Path
from typing import Any

from ...errors import DataError, one_line

JsonObject = dict[str, Any]


def find(folder: Path | None, name: str) -> Path | None:
    """Return the file of that name in `folder` or, where that is called `onnx`, in the folder above."""
    if folder is None:
        return None
    places = [folder]
    if folder.resolve().name.lower() == "onnx":
        places.append(folder.resolve().parent)
    for place in places:
        if (place / name).is_file():
            return place / name
    return None


def read_text_config(tokenizer_folder: Path | None, model_folder: Path | None) -> JsonObject:
    """Return config.json and tokenizer_config.json merged, each from the tokenizer's folder or else the model's."""
    config: JsonObject = {}
    for name in ("config.json", "tokenizer_config.json"):
        path = find(tokenizer_folder, name) or find(model_folder, name)
        config |= read_json(path)
    return config


def read_json(path: Path | None) -> JsonObject:
    """Return the object in a JSON file, or an empty one if there is no `path`."""
    if path is None:
        return {}
    try:
        content = json.loads(path.read_bytes())
    except OSError as error:
        raise DataError(f"cannot read '{path}': {error.strerror}") from error
    except ValueError as error:
        raise DataError(f"'{path}' is not JSON ({one_line(error)}); repair or move it") from error
    if not isinstance(content, dict):
        raise DataError(f"'{path}' holds no JSON object; repair or move it")
    return content
