"""Finds from its sidecar files where a text model's position ids start."""

import os
from pathlib import Path

from ...graph.core.inputs import Input
from .. import tokens
from . import sidecars
from .sidecars import JsonObject

# The types of model that count their positions from one past the padding token's id, as RoBERTa does.
_ROBERTA_LIKE_TYPES = {
    "altclip",
    "camembert",
    "data2vec-text",
    "esm",
    "ibert",
    "layoutlmv3",
    "lilt",
    "longformer",
    "luke",
    "markuplm",
    "mpnet",
    "roberta",
    "roberta-prelayernorm",
    "xlm-roberta",
    "xlm-roberta-xl",
    "xmod",
}
# How the names of their model and tokenizer classes start.
_ROBERTA_LIKE_CLASSES = ("Camembert", "Longformer", "MPNet", "Roberta", "XLMRoberta")
ROBERTA_PAD_ID = 1
# Such a model's table of positions has so many rows more than it takes tokens: 514 for 512.
ROBERTA_SPARE_ROWS = 2


def numbered(inputs: list[Input], folder: Path | None, tokenizer: str | os.PathLike[str] | None) -> list[Input]:
    """Return the inputs, with position ids that do not start at 0 described as `OffsetPositions`.

    `folder` is the model's, and `tokenizer` is the value of `--tokenizer`.
    """
    if not any(tokens.is_positions(spec.name) for spec in inputs):
        return inputs
    path = sidecars.find(folder, "tokenizer.json") if tokenizer is None else tokens.tokenizer_file(tokenizer)
    config = sidecars.read_text_config(path.parent if path else None, folder)
    start = first_position(config, sidecars.read_json(path))
    if not start:
        return inputs
    return [
        tokens.OffsetPositions(**vars(spec), padding=start - 1) if tokens.is_positions(spec.name) else spec
        for spec in inputs
    ]


def first_position(config: JsonObject, tokenizer: JsonObject) -> int:
    """Return the position id of a text's first token.

    `config` is from `sidecars.read_text_config`, and `tokenizer` is the contents of tokenizer.json.
    """
    if not _is_roberta_like(config, tokenizer):
        return 0
    pad_id = config.get("pad_token_id")
    if not isinstance(pad_id, int):
        pad_id = ROBERTA_PAD_ID
    return pad_id + 1


def has_spare_rows(table_size: int) -> bool:
    """Return whether a table of positions has a round number of rows plus RoBERTa's spare ones."""
    return table_size % 8 == ROBERTA_SPARE_ROWS


def _is_roberta_like(config: JsonObject, tokenizer: JsonObject) -> bool:
    """Decide by the model's type, since other models borrow RoBERTa's tokenizer. Without it, weaker signs do."""
    if "model_type" in config:
        return str(config["model_type"]) in _ROBERTA_LIKE_TYPES
    classes = config.get("architectures") or config.get("tokenizer_class")
    if classes:
        class_name = classes[0] if isinstance(classes, list) else classes
        return str(class_name).startswith(_ROBERTA_LIKE_CLASSES)
    table_size = config.get("max_position_embeddings")
    if isinstance(table_size, int):
        return has_spare_rows(table_size)
    post_processor = tokenizer.get("post_processor")
    if not isinstance(post_processor, dict):
        return False
    return post_processor.get("type") == "RobertaProcessing" and post_processor.get("cls") == ["<s>", 0]
