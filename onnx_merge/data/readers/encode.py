"""Texts as a model's inputs, by a tokenizer.json. Needs the `text` extra."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ...arrays import Lazy
from ...errors import DataError, UsageError, one_line
from ...graph.core.inputs import Input
from ...runtime.masks import is_mask
from .. import tokens
from . import positions
from . import sidecars as beside
from .fit import Extent, Rows, block
from .text import Text

USUAL_LIMIT = 512
UNLIMITED = 10**6  # transformers writes 1e30 for no limit
# The tokenizer classes of transformers that pad on the left unless their files say otherwise.
LEFT_PADDED = ("CodeLlama", "Cohere", "Gemma", "Llama", "Siglip2", "XLNet")


def encode(
    texts: Sequence[Text], path: Path, inputs: list[Input], limit: int, rng: np.random.Generator, folder: Path | None
) -> list[Rows | Extent]:
    """A part for each sample, of which `limit` are tokenised."""
    ids, *others = tokens.primary(inputs)
    if others or len(ids.dims) != 2 or ids.dtype.kind not in "iuf":
        raise UsageError(
            f"a tokenizer feeds one input of ids [batch, tokens], with its mask and token types, but the model takes "
            f"{', '.join(f'{spec} of {spec.dtype}' for spec in inputs)}; pass arrays"
        )
    each = ids.dims[0] or 1
    if not (count := len(texts) // each):
        raise DataError(f"the model takes {each} texts at a time, and the data holds {len(texts)}")
    tokenizer = beside.settings(path)
    config = beside.text_settings(path.parent, folder)
    fed = [ids, *(x for x in inputs if x is not ids and (is_mask(x.name) or tokens.is_segments(x.name)))]
    masked = any(is_mask(spec.name) for spec in fed)
    declared = next((spec.dims[1] for spec in fed if spec.dims[1]), None)
    asked = declared or next((spec.shape[1] for spec in fed if spec.shape), None)
    drawn = np.sort(rng.choice(count, min(limit, count), replace=False)).tolist()
    chosen = [texts[at * each + row] for at in drawn for row in range(each)]
    encoded, pad = _tokenise(chosen, path, tokenizer, config, asked)
    padding = tokenizer.get("padding") or {}
    pads_left = str(config.get("tokenizer_class")).startswith(LEFT_PADDED)
    side = _side("padding_side", config, padding, "Left" if pads_left else "Right")
    common = (asked or max(len(x.ids) for x in encoded)) if masked else declared
    parts: list[Rows | Extent] = [Extent(1, each, each)] * count
    parts.append(Extent(0, len(texts) % each, each))
    for number, at in enumerate(drawn):
        batch = encoded[number * each : (number + 1) * each]
        length = common or len(batch[0].ids)
        if not common and any(len(x.ids) != length for x in batch):
            raise DataError(f"the model takes {each} texts at a time and has no mask for their padding; pass arrays")
        planes = np.zeros((3, each, length), np.int32)
        planes[0] = pad
        planes[2] = padding.get("pad_type_id", 0)
        for row, x in enumerate(batch):
            if not 0 < (size := len(x.ids)) <= length:
                text = chosen[number * each + row]
                raise DataError(f"the text {text!r:.40} gives {size} tokens, and the model takes 1 to {length}")
            start = length - size if side == "Left" else 0
            planes[:, row, start : start + size] = x.ids, x.attention_mask, x.type_ids
        feed = {spec.name: Lazy.of(planes[0 if spec is ids else 1 if is_mask(spec.name) else 2]) for spec in fed}
        parts[at] = block(feed, inputs, f"text {at * each + 1}", whole_feed=True)
    return parts


def _tokenise(
    texts: list[Text], path: Path, tokenizer: dict[str, Any], config: dict[str, Any], length: int | None
) -> tuple[list[Any], int]:
    """The truncated encodings, and the id to pad with. Settings go in as JSON, which every release reads alike."""
    try:
        from tokenizers import Tokenizer
    except ImportError as error:
        raise DataError("reading text needs tokenizers: install onnx-merge with its [text] extra") from error
    own = tokenizer.get("truncation") or {}
    try:
        cut = {
            "direction": _side("truncation_side", config, own, "Right"),
            "strategy": own.get("strategy", "LongestFirst"),
            "max_length": length or own.get("max_length") or _limit(config, tokenizer),
            "stride": 0,
        }
        made = Tokenizer.from_str(json.dumps(tokenizer | {"truncation": cut, "padding": None})).compile()
        return made.encode_batch(texts), _pad_id(made, tokenizer, config)
    except DataError:
        raise
    except Exception as error:  # the library raises plain Exception
        raise DataError(f"cannot tokenise with '{path}': {one_line(error)}; pass the model's tokenizer.json") from error


def _side(key: str, config: dict[str, Any], own: dict[str, Any], usual: str) -> str:
    """Left or Right. As in transformers, the `key` of tokenizer_config.json comes before the tokenizer's `own`."""
    side = config.get(key) or own.get("direction") or usual
    if str(side).capitalize() not in ("Left", "Right"):
        raise DataError(f"the tokenizer's {key} is {side!r:.40}; make it 'left' or 'right'")
    return str(side).capitalize()


def _limit(config: dict[str, Any], tokenizer: dict[str, Any]) -> int:
    """How many tokens the model has positions for."""
    table = config.get("max_position_embeddings")
    if isinstance(table, int):
        spare = 2 if table % 8 == 2 else 0  # 514 rows are for 512 tokens, also in a model that we do not know
        table -= max(positions.first(config, tokenizer), spare)
    sizes = [config.get("model_max_length"), table, config.get("n_positions")]
    return min((int(x) for x in sizes if isinstance(x, int | float) and 0 < x < UNLIMITED), default=USUAL_LIMIT)


def _pad_id(made: Any, tokenizer: dict[str, Any], config: dict[str, Any]) -> int:
    def of(token: Any) -> int | None:
        token = token.get("content") if isinstance(token, dict) else token
        return made.token_to_id(token) if isinstance(token, str) else None

    found = [(tokenizer.get("padding") or {}).get("pad_id"), of(config.get("pad_token")), config.get("pad_token_id")]
    found += [of("[PAD]"), of("<pad>"), of(config.get("eos_token")), config.get("eos_token_id")]
    return next((x for x in found if isinstance(x, int) and x >= 0), 0)
