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

Values = Mapping[str, Any]  # one batch by name: the values of the parts, and the padding mask if there is one


def read(part: Part, values: Values) -> Array:
    """Return a part's values from one batch: finite, in float32, and less any shift that a Softmax would ignore."""
    y = finite(np.atleast_1d(values[part.name]).astype(np.float32, copy=False))
    if part.centred:
        return y - y.mean(part.axis, keepdims=True)
    return y


def is_broken(part: Part, old: Values, new: Values) -> bool:
    """Tell whether a candidate's values have another shape than the original's, or are not finite where those are."""
    y = old[part.name]
    estimate = new[part.name]
    if np.shape(y) != np.shape(estimate):
        return True
    return bool((np.isfinite(y) & ~np.isfinite(estimate)).any())


def probabilities(part: Part, y: Array) -> Array:
    """Turn a part's scores `y` into probabilities of the same shape."""
    if part.squashed:
        return y
    if part.link == "Softmax":
        return softmax(y, part.axis)
    return expit(y)


def padding(part: Part, values: Values) -> Array:
    """Return ones at real cells and zeros at padding, in the part's shape but with one channel."""
    shape = list(np.shape(values[part.name]) or (1,))
    shape[part.axis] = 1
    mask = real_tokens(values)  # [batch, tokens]
    if mask is not None and len(mask) == shape[0]:
        token_axes = part.dynamic or {1}  # where no size follows the input's, tokens are taken to follow the batch
        for axis in range(1, len(shape)):
            if axis in token_axes and shape[axis] == mask.shape[1]:
                other_axes = tuple(other for other in range(1, len(shape)) if other != axis)
                return np.broadcast_to(np.expand_dims(mask, other_axes), shape)
    return np.ones(shape, np.float32)


def along(part: Part, vector: Array, rank: int) -> Array:
    """Reshape a vector `[channels]` to broadcast against a part's values, which have `rank` axes."""
    later_axes = rank - 1 - part.axis % rank
    return vector.reshape(-1, *[1] * later_axes)


def fair_share(part: Part, classes: int) -> float:
    """Return the share of the answers under which a class is rare. Each sigmoid has two classes of its own."""
    return SETTINGS.rare_class / (classes if part.link == "Softmax" else 2)


@dataclass(frozen=True)
class Task:
    """What the outputs of a model mean. `identify` builds it.

    Attributes:
        name: One of classification, segmentation, detection, language, embedding and regression.
        parts: The values that are judged.
        rare: For each part whose cells are mostly background, a mask `[channels]` of the foreground classes.
        columns: The scales of the parts that are, or may be, plain numbers.
        shares: For each part with class scores, the share `[classes]` of the original's answers that each class gets.
        masses: For the same parts, the mean probability `[classes]` of each class.
    """

    name: str
    parts: list[Part]
    rare: dict[Part, Array] = field(default_factory=dict)
    columns: dict[Part, Columns] = field(default_factory=dict)
    shares: dict[Part, Array] = field(default_factory=dict)
    masses: dict[Part, Array] = field(default_factory=dict)

    def compared(self, part: Part, values: Values) -> Array:
        """Return the numbers whose error counts.

        They are the part's values. But where a Sigmoid only bounds a reconstruction of the input, they are the
        Sigmoid's results, since those are what resembles the input.
        """
        y = read(part, values)
        if part.link and part in self.columns and self.columns[part].copies:
            return probabilities(part, y)
        return y

    def confidence(self, part: Part, values: Values) -> Array | None:
        """Return the highest probability of a foreground class in each of a part's cells, shaped like `padding`.

        It comes from any part with the same cells, so a detector's boxes get it from its scores. Without such a part,
        the result is None.
        """
        shape = padding(part, values).shape
        confidences = []
        for other, foreground in self.rare.items():
            has_same_cells = other.cells == part.cells and values[other.name].size == np.prod(shape) * len(foreground)
            if has_same_cells:
                p = probabilities(other, read(other, values))
                confidences.append(p.compress(foreground, other.axis).max(other.axis).reshape(shape))
        return np.max(confidences, axis=0) if confidences else None

    def weights(self, part: Part, values: Values) -> Array:
        """Return how much the squared error of each of a part's values counts, given the original's `values`.

        Padding does not count, background counts little, and each column counts by its own scale. The result
        broadcasts against the part's values.
        """
        weights = padding(part, values)
        confidence = self.confidence(part, values)
        if confidence is not None:
            weights = weights * (confidence**2 + np.float32(SETTINGS.background_weight))
        if part in self.columns:
            weights = weights * self.columns[part].weights
        return weights

    def own_share(self, part: Part) -> Array | float:
        """Return the share of each column's variance that is not merely copied from an input."""
        return self.columns[part].own_share if part in self.columns else 1.0

    def class_weights(self, part: Part, values: Values) -> Array | float:
        """Return how much more each cell counts in the loss, so that every rare class has its fair share of it."""
        if part not in self.shares:
            return 1.0
        if self.name == "detection" and part not in self.rare:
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

        def boost(share: Array) -> Array:
            """Return the factor that raises each class from its `share` to the fair one."""
            return along(part, np.maximum(1, fair / share).astype(np.float32), p.ndim)

        # The mean probability counts as a share too. Otherwise a class that is seldom the answer, but often nearly
        # so, would take over the loss.
        masses = self.masses[part]
        yes_weights = p * boost(np.maximum(shares, masses))
        if part.link == "Softmax":
            return yes_weights.sum(part.axis, keepdims=True)
        no_weights = (1 - p) * boost(1 - np.minimum(shares, masses))
        return yes_weights + no_weights
