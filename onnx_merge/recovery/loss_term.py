"""One term of the loss: how far one of the student's values is from the original's.

It is the weighted squared error as a share of the value's variation. For class scores, most of it goes to the
Kullback-Leibler divergence of tempered probabilities instead, scaled to the same curvature.
"""

from dataclasses import dataclass

import numpy as np
from scipy.special import log_expit, log_softmax

from ..arrays import Array
from ..graph.ops.tape import MIN_DIVISOR, Tape
from ..quality.parts import Part
from ..quality.reference import Reference
from ..quality.task import Task, probabilities, read
from ..settings import SETTINGS

HEDGED_SHARE = 0.5  # of the divergence's share is left where the user may read the scores as plain numbers
LEAST_CURVATURE = 0.02  # the divergence is divided by its curvature, which nears zero when all answers are confident


@dataclass(frozen=True)
class LossTerm:
    """The loss at one part, which is `squared · (y − ŷ)² + 2 · divergence · KL` for each value, before weighting."""

    part: Part
    squared: float  # the factor of the squared error
    divergence: float = 0.0  # the factor of the divergence
    temperature: float = 1.0  # what the scores are divided by before they become probabilities
    any_scale: bool = False  # whether training compares the best multiple of the student's value, and not that itself

    @classmethod
    def of(cls, task: Task, part: Part, reference: Reference, weight: float, score_share: float) -> LossTerm | None:
        """Return a term that is scaled to the original's values in `reference`, or None if those do not vary.

        An error as large as their variation has a loss of `weight`. If the part holds class scores, the divergence
        gets `score_share` of that.
        """
        variation = reference.variation(task, part)
        if not variation.any():
            return None
        scale = weight / float(variation.mean())
        if not part.link:
            return cls(part, scale)
        if part.hedged:
            score_share *= HEDGED_SHARE

        batches = [(task.weights(part, values), read(part, values)) for values in reference]
        _, first_scores = batches[0]
        channels = first_scores.shape[part.axis]
        total_weight = sum(float(np.broadcast_to(weights, y.shape).sum(dtype=float)) for weights, y in batches)
        cells = total_weight / channels
        deviation = float(variation.sum() / cells / channels) ** 0.5
        temperature = 1.0 if part.vocabulary else SETTINGS.temperature * deviation
        curvature = sum(_curvature(part, y / temperature, weights) for weights, y in batches) / cells
        divergence = score_share * scale * channels * temperature**2 / max(curvature, LEAST_CURVATURE)
        return cls(part, (1 - score_share) * scale, divergence, temperature)

    def errors(self, y: Array, estimate: Array) -> Array:
        """Return the loss of each of the student's values, `estimate`, against the original's, `y`."""
        errors = self.squared * np.square(y - estimate, dtype=float)
        if self.divergence:
            errors += 2 * self.divergence * _divergence(self.part, y / self.temperature, estimate / self.temperature)
        return errors

    def random_gradient(self, y: Array, rng: np.random.Generator) -> Array:
        """Return a random `g`, shaped as `y`, for which the mean of `(g·δ)²` is the loss of a small change `δ`."""
        part = self.part
        g = self.squared**0.5 * rng.standard_normal(y.shape, np.float32)
        if self.divergence:
            p = probabilities(part, y / self.temperature)
            noise = rng.standard_normal(y.shape, np.float32)
            if part.link == "Softmax":  # with the covariance diag(p) − ppᵀ
                noise = np.sqrt(p) * noise
                noise -= p * noise.sum(part.axis, keepdims=True)
            else:
                noise = np.sqrt(p * (1 - p)) * noise
            g += self.divergence**0.5 / self.temperature * noise
        if part.centred:
            g = g - g.mean(part.axis, keepdims=True)
        return g

    def write_gradient(self, tape: Tape, estimate: str, target: str, weight: str) -> str:
        """Add nodes that compute half the gradient of the weighted `errors` at `estimate`, and return its name."""
        if self.any_scale:
            estimate = tape.Mul(estimate, _write_best_multiple(tape, estimate, target, weight))
        gradient = tape.Sub(estimate, target)
        if self.part.centred:
            gradient = tape.Sub(gradient, tape.ReduceMean(gradient, axes=[self.part.axis]))
        gradient = tape.Mul(gradient, self.squared)
        if self.part.link:
            estimated = self._write_probabilities(tape, estimate)
            wanted = self._write_probabilities(tape, target)
            gradient = tape.Add(gradient, tape.Mul(tape.Sub(estimated, wanted), self.divergence / self.temperature))
        return tape.Mul(gradient, weight)

    def _write_probabilities(self, tape: Tape, scores: str) -> str:
        tempered = tape.Mul(scores, 1 / self.temperature)
        if self.part.link == "Softmax":
            return tape.Softmax(tempered, axis=self.part.axis)
        return tape.Sigmoid(tempered)


def _write_best_multiple(tape: Tape, estimate: str, target: str, weight: str) -> str:
    """Add nodes that compute the one number by which `estimate` comes nearest to `target`, and return its name."""
    weighted = tape.Mul(estimate, weight)
    square = tape.ReduceSum(tape.Mul(weighted, estimate), keepdims=0)
    return tape.Div(tape.ReduceSum(tape.Mul(weighted, target), keepdims=0), tape.Max(square, MIN_DIVISOR))


def _curvature(part: Part, scores: Array, weights: Array) -> float:
    """Return the divergence's second derivative by each score, `p(1 − p)`, summed with `weights`."""
    p = probabilities(part, scores)
    return float((weights * p * (1 - p)).sum())


def _divergence(part: Part, y: Array, estimate: Array) -> Array:
    """Return each class's term `p · log(p / q)` of the KL divergence, from the scores of `p` and of `q`."""
    if part.link == "Softmax":
        return _relative_entropy(log_softmax(y, part.axis), log_softmax(estimate, part.axis))
    positive = _relative_entropy(log_expit(y), log_expit(estimate))
    negative = _relative_entropy(log_expit(-y), log_expit(-estimate))
    return positive + negative


def _relative_entropy(log_p: Array, log_q: Array) -> Array:
    return np.exp(log_p) * (log_p - log_q)
