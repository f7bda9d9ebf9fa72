"""Reads the `--plan` strings that a `--speedup` run prints.

A plan has one size for each offer of each move, in order. Every weight that can be factorised has an offer, and so has
every encoder, even where no option saves time. So a plan does not depend on the latency model, or on its rates.

A plan may lack the last entry, for the height of the picture, which then stays as it is.

The short form, which versions up to 0.4.0 wrote, leaves some other offers out too. The rule for which is a part of
that format, and is fixed here for good. It is not a model of time.
"""

from collections.abc import Sequence
from math import prod

import numpy as np

from ..arrays import Array
from ..graph.layers.sharing import Weight
from ..graph.units.groups import Structure
from ..passes.factor import Factor
from ..passes.move import Move
from ..passes.resolution import Resolution
from ..passes.tokens import Tokens
from ..recovery.factors import second_taps

# The short form lists a weight if its least rank lowers its multiply-accumulates by more than these.
_PER_MIDDLE_ELEMENT = 30
_PER_CONV = 6e5
_PER_DENSE_LAYER = 2e4


def full_form(plan: Sequence[int], moves: Sequence[Move], structure: Structure, alive: Array) -> list[int]:
    """Return a plan with one size for each offer. One that fits neither form comes back as it is."""
    if len(plan) == sum(len(move.offers) for move in moves):
        return list(plan)
    pictures = [move for move in moves if isinstance(move, Resolution) and move.offers]
    if pictures:  # whose offer is the last
        earlier = [move for move in moves if move not in pictures]
        return [*full_form(plan, earlier, structure, alive), int(pictures[0].offers[0].sizes[-1])]
    given = list(plan)
    sizes = []
    for move in moves:
        for index, offer in enumerate(move.offers):
            if isinstance(move, Factor):
                is_listed = _lists(move.weights[index], move.ranks(move.weights[index]), structure, alive)
            else:
                is_listed = bool(given) or not isinstance(move, Tokens)  # whose offer is the last
            if is_listed and not given:
                return list(plan)
            sizes.append(given.pop(0) if is_listed else int(offer.sizes[-1]))
    return list(plan) if given else sizes


def _lists(weight: Weight, ranks: Array, structure: Structure, alive: Array) -> bool:
    """Tell whether the short form has an entry for a weight that can take these `ranks`."""
    shape = structure.seen.shape
    taps = weight.lead.kernel.window.taps
    across = second_taps(weight.lead)
    units, inputs = (int(mask.sum()) for mask in structure.masks(weight.lead, alive))
    saved = np.zeros(len(ranks))
    for layer in weight.uses:
        positions = prod(shape[layer.output]) / layer.units
        stretch = shape[layer.input][3] / shape[layer.output][3] if across > 1 else 1
        per_rank = stretch * inputs * taps / across + _PER_MIDDLE_ELEMENT * stretch + units * across
        fixed = _PER_CONV if layer.op == "Conv" else _PER_DENSE_LAYER
        saved += positions * units * inputs * taps - (fixed + positions * ranks * per_rank)
    return bool((saved > 0).any())
