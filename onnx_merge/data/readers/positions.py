"""Where a text model's position ids start, by the files beside it."""

import os
from pathlib import Path
from typing import Any

from ...graph.core.inputs import Input
from .. import tokens
from . import sidecars as beside

# The types of model that count their positions from one past the padding token's id, as RoBERTa does.
_ROBERTA_KIN = {
    *("altclip", "camembert", "data2vec-text", "esm", "ibert", "layoutlmv3", "lilt", "longformer", "luke", "markuplm"),
    *("mpnet", "roberta", "roberta-prelayernorm", "xlm-roberta", "xlm-roberta-xl", "xmod"),
}
_ROBERTA_CLASSES = ("Camembert", "Longformer", "MPNet", "Roberta", "XLMRoberta")
ROBERTA_PADDING = 1


def first(config: dict[str, Any], tokenizer: dict[str, Any]) -> int:
    """The position id of a text's first token. `config` is from `beside.text_settings`."""
    if not _counts_as_roberta(config, tokenizer):
        return 0
    padding = config.get("pad_token_id")
    return 1 + (padding if isinstance(padding, int) else ROBERTA_PADDING)


def numbered(inputs: list[Input], folder: Path | None, tokenizer: str | os.PathLike[str] | None) -> list[Input]:
    """The inputs, of which position ids know where they start. `folder` is the model's."""
    if not any(tokens.is_positions(spec.name) for spec in inputs):
        return inputs
    path = beside.find(folder, "tokenizer.json") if tokenizer is None else tokens.tokenizer_file(tokenizer)
    config = beside.text_settings(path.parent if path else None, folder)
    start = first(config, beside.settings(path))
    if not start:
        return inputs
    return [
        tokens.OffsetPositions(**vars(spec), padding=start - 1) if tokens.is_positions(spec.name) else spec
        for spec in inputs
    ]


def _counts_as_roberta(config: dict[str, Any], tokenizer: dict[str, Any]) -> bool:
    """The model's type decides, since other models borrow RoBERTa's tokenizer. Without it, weaker signs do."""
    if "model_type" in config:
        return str(config["model_type"]) in _ROBERTA_KIN
    classes = config.get("architectures") or config.get("tokenizer_class")
    if classes:
        return str(classes[0] if isinstance(classes, list) else classes).startswith(_ROBERTA_CLASSES)
    table = config.get("max_position_embeddings")
    if isinstance(table, int):
        return table % 8 == 2  # 514 rows for 512 tokens
    steps = tokenizer.get("post_processor")
    return isinstance(steps, dict) and steps.get("type") == "RobertaProcessing" and steps.get("cls") == ["<s>", 0]
