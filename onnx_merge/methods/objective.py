"""What counts as a large change of an output, for ranking units and for refining weights."""

from dataclasses import dataclass

import numpy as np

from ..arrays import Array

TEMPERATURE = 0.7  # in standard deviations of the class scores


def softmax(scores: Array, axis: int) -> Array:
    powers = np.exp(np.maximum(scores - scores.max(axis, keepdims=True), -60))
    return powers / powers.sum(axis, keepdims=True)


@dataclass(frozen=True)
class Objective:
    """Squared error as a share of `variation`. Of class scores, the leading ones count the most."""

    variation: float  # Σ (y − mean)² of one sample
    centred: int | None
    classes: int | None
    class_share: float  # of the loss, for the leading classes
    temperature: float | None = None  # where the scores are known to be logits

    def _centre(self, g: Array) -> Array:
        return g if self.centred is None else g - g.mean(self.centred, keepdims=True)

    def _temperature(self, y: Array, axis: int) -> float:
        return self.temperature or TEMPERATURE * (self.variation / y.shape[axis]) ** 0.5

    def direction(self, y: Array, rng: np.random.Generator) -> Array:
        """A random `g` for which the mean of `(g·δ)²` is the loss of a small change `δ`."""
        g = rng.standard_normal(y.shape, np.float32)
        if (axis := self.classes) is not None:
            p = softmax(y / self._temperature(y, axis), axis)
            tilted = np.sqrt(p) * rng.standard_normal(y.shape, np.float32)
            tilted -= p * tilted.sum(axis, keepdims=True)
            tilted *= np.sqrt(y.shape[axis] / max(float((p * (1 - p)).sum(axis).mean()), 0.02))
            g = (1 - self.class_share) ** 0.5 * g + self.class_share**0.5 * tilted
        return (self._centre(g) / self.variation**0.5).astype(np.float32)

    def gradient(self, estimate: Array, y: Array) -> Array:
        g = self._centre(estimate - y)
        if (axis := self.classes) is not None:
            heat = self._temperature(y, axis)
            tilted = (softmax(estimate / heat, axis) - softmax(y / heat, axis)) * (heat * y.shape[axis])
            g = (1 - self.class_share) * g + self.class_share * tilted
        return (g / self.variation).astype(np.float32)
