"""Steers synthetic images towards every class, by gradient ascent on the input.

Noise alone leaves most class features of a deep net silent. They would look removable, and their loss would not show
in the error.
"""

import numpy as np
from scipy.special import softmax

from ...arrays import Array
from ...graph.core.net import Net
from ...methods import noise, solve
from ...runtime.gradient import Backward
from ...runtime.runner import Runner
from ...settings import SETTINGS
from .sources import FloatSource

CLASS_STRIDE = 7919  # a prime, so that consecutive samples visit all classes, and not just neighbouring ones
SUFFICIENT_PROBABILITY = 0.9  # a sample whose class has this much is steered no further


class Steering:
    """Moves samples of a classifier's one input towards classes. `scores` names the value of class scores."""

    def __init__(self, runner: Runner, net: Net, source: FloatSource, scores: str) -> None:
        self._runner = runner
        self._source = source
        self._scores = scores
        self._forward = runner.engine.part(net, net.upstream([scores]), runner.example, [scores])
        self._backward = Backward(runner.engine, net, [scores], [source.spec.name])

    def steer(self, x: Array, rng: np.random.Generator) -> Array:
        """Move each of the samples `[samples, *shape]` towards a class of its own, in place, and return them."""
        step_size = np.float32(SETTINGS.steering_size * x.std(dtype=float))
        sample_numbers = rng.integers(2**31) + np.arange(len(x))
        batch_size = self._runner.backward_size
        for start in range(0, len(x), batch_size):
            batch = slice(start, start + batch_size)
            for _ in range(SETTINGS.steering_steps):
                gradient = self._gradient(x[batch], sample_numbers[batch])
                x[batch] = self._source.clip(x[batch] + step_size * noise.smoothed(gradient))
        return x

    def _gradient(self, x: Array, sample_numbers: Array) -> Array:
        """Return the gradient at `x` of the log-probability of each sample's class, which its number decides."""
        name = self._source.spec.name
        feed = {name: np.concatenate(x)}
        scores = self._forward.run(feed)[self._scores]
        probabilities = softmax(scores.astype(np.float32).reshape(len(x), -1), 1)
        classes = probabilities.shape[1]
        targets = sample_numbers * CLASS_STRIDE % classes
        one_hot = np.arange(classes) == targets[:, None]
        needs_steering = probabilities[one_hot] < SUFFICIENT_PROBABILITY
        seed = (one_hot - probabilities) * needs_steering[:, None]
        gradients, _ = self._backward.run(feed | {f"{self._scores}/seed": seed.reshape(scores.shape)})
        if name not in gradients:
            return np.zeros_like(x)
        return solve.finite(gradients[name]).reshape(x.shape)
