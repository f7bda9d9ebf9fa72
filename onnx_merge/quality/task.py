"""What a model's outputs are, and so how much each of their values counts in the loss and in the gate."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from scipy.special import expit, softmax

from ..arrays import Array
from ..methods.solve import finite
from ..runtime.masks import real_tokens
from ..settings import SETTINGS
from .columns import Columns
from .parts import Part

Values = Mapping[str, Any]  # the parts and the padding mask of one batch


def read(part: Part, values: Values) -> Array:
    """A part's finite values in float32, less any shift that means nothing."""
    y = finite(np.atleast_1d(values[part.name]).astype(np.float32, copy=False))
    return y - y.mean(part.axis, keepdims=True) if part.centred else y


def is_broken(part: Part, old: Values, new: Values) -> bool:
    """Whether a candidate's values have another shape than the original's, or are not finite where those are."""
    y, estimate = old[part.name], new[part.name]
    return np.shape(y) != np.shape(estimate) or bool((np.isfinite(y) > np.isfinite(estimate)).any())


def probabilities(part: Part, y: Array) -> Array:
    return y if part.squashed else softmax(y, part.axis) if part.link == "Softmax" else expit(y)


def padding(part: Part, values: Values) -> Array:
    """Ones at real cells and zeros at padding, with one channel."""
    shape, mask = list(np.shape(values[part.name]) or (1,)), real_tokens(values)
    shape[part.axis] = 1
    for axis in range(1, len(shape)) if mask is not None and len(mask) == shape[0] else ():
        assert mask is not None
        if shape[axis] == mask.shape[1] and (axis in part.dynamic or (axis == 1 and not part.dynamic)):
            return np.broadcast_to(np.expand_dims(mask, tuple(set(range(1, len(shape))) - {axis})), shape)
    return np.ones(shape, np.float32)


def along(part: Part, vector: Array, rank: int) -> Array:
    """A vector with an entry for each channel, shaped to broadcast against a part's values."""
    return vector.reshape(-1, *[1] * (rank - 1 - part.axis % rank))


def fair_share(part: Part, classes: int) -> float:
    """The share of the answers under which a class is rare. Each sigmoid has two classes of its own."""
    return SETTINGS.rare_class / (classes if part.link == "Softmax" else 2)


@dataclass(frozen=True)
class Task:
    name: str
    parts: list[Part]
    rare: dict[Part, Array] = field(default_factory=dict)  # which channels stand out from a part's background
    columns: dict[Part, Columns] = field(default_factory=dict)  # of the parts that are, or may be, plain numbers
    shares: dict[Part, Array] = field(default_factory=dict)  # of the original's answers, for each class of a part
    masses: dict[Part, Array] = field(default_factory=dict)  # the mean probability of each

    def confidence(self, part: Part, values: Values) -> Array | None:
        """For each cell of a part, the highest probability of a rare class in any part with those cells."""
        shape = padding(part, values).shape
        found = [
            probabilities(other, read(other, values)).compress(rare, other.axis).max(other.axis).reshape(shape)
            for other, rare in self.rare.items()
            if other.cells == part.cells and values[other.name].size == np.prod(shape) * len(rare)
        ]
        return np.max(found, 0) if found else None

    def weights(self, part: Part, values: Values) -> Array:
        """How much each of a part's values counts, given the original's. The result broadcasts against them."""
        weights = padding(part, values)
        confidence = self.confidence(part, values)
        if confidence is not None:
            weights = weights * (confidence**2 + np.float32(SETTINGS.background_weight))
        if part in self.columns:
            weights = weights * self.columns[part].weights
        return weights

    def own_share(self, part: Part) -> Array | float:
        """The share of each column's variance that is not merely copied from an input."""
        return self.columns[part].own_share if part in self.columns else 1.0

    def class_weights(self, part: Part, values: Values) -> Array | float:
        """How much more each cell counts in the loss, so that every rare class has its fair share of it."""
        if part not in self.shares or (self.name == "detection" and part not in self.rare):
            return 1.0
        shares = self.shares[part]
        if part in self.rare:  # confidence has lifted these out of the background, so they only share with each other
            foreground = self.rare[part]
            fair = SETTINGS.rare_class * shares[foreground].mean()
        else:
            fair = fair_share(part, len(shares))
        if min(shares.min(), 1 - shares.max()) >= fair:
            return 1.0
        p = probabilities(part, read(part, values))

        def raised(share: Array) -> Array:
            return along(part, np.maximum(1, fair / share).astype(np.float32), p.ndim)

        # A class that is seldom the answer, but often a near one, would otherwise take over the loss.
        masses = self.masses[part]
        weights = p * raised(np.maximum(shares, masses))
        if part.link == "Softmax":
            return weights.sum(part.axis, keepdims=True)
        return weights + (1 - p) * raised(1 - np.minimum(shares, masses))
