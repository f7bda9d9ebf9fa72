"""Turns texts into a model's token ids, mask and token types, by a tokenizer.json. This needs the `text` extra.

Throughout, `tokenizer_json` is the contents of that file, and `config` is from `sidecars.read_text_config`.
"""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ...arrays import Lazy
from ...errors import DataError, UsageError, one_line
from ...graph.core.inputs import Input
from ...runtime.masks import is_mask
from .. import tokens
from . import positions, sidecars
from .input_shapes import DataBlock, Extent, fit_to_inputs
from .sidecars import JsonObject
from .text import Text

# Texts are cut to so many tokens if no file gives a limit.
DEFAULT_MAX_LENGTH = 512
# A limit of this or more means that there is none. For that, transformers writes 1e30.
UNLIMITED = 10**6
# The tokenizer classes of transformers that pad on the left unless their files say otherwise.
LEFT_PADDED_CLASSES = ("CodeLlama", "Cohere", "Gemma", "Llama", "Siglip2", "XLNet")


@dataclass(frozen=True)
class _TokenPadding:
    """How a short text is filled up."""

    side: str  # "Left" or "Right".
    token_id: int
    type_id: int


def tokenize(
    texts: Sequence[Text],
    path: Path,
    inputs: list[Input],
    limit: int,
    rng: np.random.Generator,
    model_folder: Path | None,
) -> list[DataBlock | Extent]:
    """Return a part for each sample, of which `limit` are drawn and tokenised by the tokenizer at `path`.

    A sample is one text, or as many as the model's fixed batch size. A last part counts the texts that fill no batch.
    """
    fed_inputs = _tokenizer_inputs(inputs)
    batch_size = fed_inputs[0].dims[0] or 1
    sample_count = len(texts) // batch_size
    if not sample_count:
        raise DataError(f"the model takes {batch_size} texts at a time, and the data holds {len(texts)}")
    tokenizer_json = sidecars.read_json(path)
    config = sidecars.read_text_config(path.parent, model_folder)
    declared_length = next((spec.dims[1] for spec in fed_inputs if spec.dims[1]), None)
    fixed_length = declared_length or next((spec.shape[1] for spec in fed_inputs if spec.shape), None)

    drawn = np.sort(rng.choice(sample_count, min(limit, sample_count), replace=False)).tolist()
    drawn_texts = [texts[sample * batch_size + row] for sample in drawn for row in range(batch_size)]
    encodings, pad_id = _encode(drawn_texts, path, tokenizer_json, config, fixed_length)
    padding = _padding(tokenizer_json, config, pad_id)
    padded_length: int | None
    if any(is_mask(spec.name) for spec in fed_inputs):
        padded_length = fixed_length or max(len(encoding.ids) for encoding in encodings)
    else:  # Without a mask, padding changes the answer, so it is added only where the model demands it.
        padded_length = declared_length

    parts: list[DataBlock | Extent] = [Extent(1, batch_size, batch_size)] * sample_count
    parts.append(Extent(0, len(texts) % batch_size, batch_size))
    for index, sample in enumerate(drawn):
        rows = slice(index * batch_size, (index + 1) * batch_size)
        length = _batch_length(encodings[rows], drawn_texts[rows], padded_length)
        feed = _padded_feed(encodings[rows], length, padding, fed_inputs)
        parts[sample] = fit_to_inputs(feed, inputs, f"text {sample * batch_size + 1}", is_feed=True)
    return parts


def _tokenizer_inputs(inputs: list[Input]) -> list[Input]:
    """Return the inputs that a tokenizer feeds: first the token ids, then any masks and token types."""
    token_ids, *others = tokens.primary(inputs)
    if others or len(token_ids.dims) != 2 or token_ids.dtype.kind not in "iuf":
        described = ", ".join(f"{spec} of {spec.dtype}" for spec in inputs)
        raise UsageError(
            "a tokenizer feeds one input of ids [batch, tokens], with its mask and token types, but the model takes "
            f"{described}; pass arrays"
        )
    fed_inputs = [token_ids]
    for spec in inputs:
        if spec is not token_ids and (is_mask(spec.name) or tokens.is_segments(spec.name)):
            fed_inputs.append(spec)
    return fed_inputs


def _batch_length(encodings: list[Any], texts: list[Text], padded_length: int | None) -> int:
    """Return the number of tokens in each row of a batch. Raises DataError if a text cannot be brought to it."""
    sizes = [len(encoding.ids) for encoding in encodings]
    if not padded_length and len(set(sizes)) > 1:
        raise DataError(f"the model takes {len(sizes)} texts at a time and has no mask for their padding; pass arrays")
    length = padded_length or sizes[0]
    for text, size in zip(texts, sizes):
        if not 0 < size <= length:
            raise DataError(f"the text {text!r:.40} gives {size} tokens, and the model takes 1 to {length}")
    return length


def _padded_feed(encodings: list[Any], length: int, padding: _TokenPadding, fed_inputs: list[Input]) -> dict[str, Lazy]:
    """Return an array [texts, length] for each of the inputs from `_tokenizer_inputs`."""
    shape = (len(encodings), length)
    token_ids = np.full(shape, padding.token_id, np.int32)
    mask = np.zeros(shape, np.int32)
    type_ids = np.full(shape, padding.type_id, np.int32)
    for row, encoding in enumerate(encodings):
        size = len(encoding.ids)
        start = length - size if padding.side == "Left" else 0
        span = slice(start, start + size)
        token_ids[row, span] = encoding.ids
        mask[row, span] = encoding.attention_mask
        type_ids[row, span] = encoding.type_ids

    feed = {fed_inputs[0].name: Lazy.of(token_ids)}
    for spec in fed_inputs[1:]:
        feed[spec.name] = Lazy.of(mask if is_mask(spec.name) else type_ids)
    return feed


def _encode(
    texts: list[Text], path: Path, tokenizer_json: JsonObject, config: JsonObject, fixed_length: int | None
) -> tuple[list[Any], int]:
    """Return the texts' encodings, truncated but not padded, and the id to pad with."""
    try:
        from tokenizers import Tokenizer
    except ImportError as error:
        raise DataError("reading text needs tokenizers: install onnx-merge with its [text] extra") from error
    stated = tokenizer_json.get("truncation") or {}
    try:
        truncation = {
            "direction": _side("truncation_side", config, stated, "Right"),
            "strategy": stated.get("strategy", "LongestFirst"),
            "max_length": fixed_length or stated.get("max_length") or _max_length(config, tokenizer_json),
            "stride": 0,
        }
        # The settings go in as JSON, which every release of the library reads alike.
        definition = tokenizer_json | {"truncation": truncation, "padding": None}
        tokenizer = Tokenizer.from_str(json.dumps(definition)).compile()
        return tokenizer.encode_batch(texts), _pad_id(tokenizer, tokenizer_json, config)
    except DataError:
        raise
    except Exception as error:  # The library raises plain Exception.
        raise DataError(f"cannot tokenise with '{path}': {one_line(error)}; pass the model's tokenizer.json") from error


def _padding(tokenizer_json: JsonObject, config: JsonObject, pad_id: int) -> _TokenPadding:
    """Return how the tokenizer's files say to pad."""
    stated = tokenizer_json.get("padding") or {}
    pads_left = str(config.get("tokenizer_class")).startswith(LEFT_PADDED_CLASSES)
    side = _side("padding_side", config, stated, "Left" if pads_left else "Right")
    return _TokenPadding(side, pad_id, stated.get("pad_type_id", 0))


def _side(key: str, config: JsonObject, stated: JsonObject, default: str) -> str:
    """Return "Left" or "Right". As in transformers, `config[key]` comes before what tokenizer.json has `stated`."""
    side = config.get(key) or stated.get("direction") or default
    capitalised = str(side).capitalize()
    if capitalised not in ("Left", "Right"):
        raise DataError(f"the tokenizer's {key} is {side!r:.40}; make it 'left' or 'right'")
    return capitalised


def _max_length(config: JsonObject, tokenizer_json: JsonObject) -> int:
    """Return how many tokens the model has positions for."""
    usable_rows = config.get("max_position_embeddings")
    if isinstance(usable_rows, int):
        # 514 rows are for 512 tokens, also in a model that we do not know.
        spare_rows = positions.ROBERTA_SPARE_ROWS if positions.has_spare_rows(usable_rows) else 0
        usable_rows -= max(positions.first_position(config, tokenizer_json), spare_rows)
    stated = [config.get("model_max_length"), usable_rows, config.get("n_positions")]
    limits = [int(limit) for limit in stated if isinstance(limit, int | float) and 0 < limit < UNLIMITED]
    return min(limits, default=DEFAULT_MAX_LENGTH)


def _pad_id(tokenizer: Any, tokenizer_json: JsonObject, config: JsonObject) -> int:
    """Return the id of the padding token: as stated, or by a usual name, or that of the end of a text, or 0."""

    def id_of(token: Any) -> int | None:
        if isinstance(token, dict):
            token = token.get("content")
        return tokenizer.token_to_id(token) if isinstance(token, str) else None

    stated = tokenizer_json.get("padding") or {}
    candidates = [
        stated.get("pad_id"),
        id_of(config.get("pad_token")),
        config.get("pad_token_id"),
        id_of("[PAD]"),
        id_of("<pad>"),
        id_of(config.get("eos_token")),
        config.get("eos_token_id"),
    ]
    for candidate in candidates:
        if isinstance(candidate, int) and candidate >= 0:
            return candidate
    return 0
