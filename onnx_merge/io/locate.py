"""Finds the model in a folder."""

import os
from pathlib import Path

from ..errors import ModelError

MAX_NAMES_IN_MESSAGE = 12


def locate(source: str | os.PathLike[str]) -> Path:
    """Return the path of the model that `source` stands for.

    A file stands for itself. A folder stands for its `model.onnx`, or else its only ONNX file; either may lie in
    `onnx/`. Links are not resolved, since a Hugging Face snapshot's external data lies beside the link.
    """
    path = Path(source)
    if not os.path.isdir(path):
        return path
    files = _onnx_files(path)
    candidates = [file for file in files if file.name == "model.onnx"] or files
    if len(candidates) == 1:
        return candidates[0]
    if not candidates:
        raise ModelError(f"the folder '{path}' holds no .onnx file, and no onnx/ folder with one")
    names = [f"'{file.relative_to(path)}'" for file in candidates[:MAX_NAMES_IN_MESSAGE]]
    if len(candidates) > MAX_NAMES_IN_MESSAGE:
        names.append("...")
    raise ModelError(f"the folder '{path}' holds several models; pass the path of one: {', '.join(names)}")


def _onnx_files(folder: Path) -> list[Path]:
    """List the ONNX files in a folder and in its subfolder `onnx`, without hidden ones."""
    try:
        entries = []
        for directory in (folder, folder / "onnx"):
            if directory.is_dir():
                entries += sorted(directory.iterdir())
        visible = [entry for entry in entries if not entry.name.startswith(".")]
        return [entry for entry in visible if entry.suffix.lower() == ".onnx" and not entry.is_dir()]
    except OSError as error:
        raise ModelError(f"cannot read '{folder}': {error.strerror}") from error
