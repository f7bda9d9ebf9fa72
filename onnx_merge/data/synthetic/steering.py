"""Steers synthetic images towards every class. Noise alone leaves most class features of a deep net silent, so they
would look removable, and their loss would not show in the error."""

import numpy as np
from scipy.special import softmax

from ...arrays import Array
from ...graph.core.net import Net
from ...methods import noise, solve
from ...runtime.gradient import Backward
from ...runtime.runner import Runner
from ...settings import SETTINGS
from .sources import Numbers


class Steering:
    def __init__(self, runner: Runner, net: Net, source: Numbers, scores: str) -> None:
        self._runner, self._source, self._scores = runner, source, scores
        self._forward = runner.engine.part(net, net.upstream([scores]), runner.example, [scores])
        self._backward = Backward(runner.engine, net, [scores], [source.spec.name])

    def __call__(self, x: Array, rng: np.random.Generator) -> Array:
        """`x` is `[samples, *shape]`."""
        size, turns = np.float32(SETTINGS.steering_size * x.std(dtype=float)), rng.integers(2**31) + np.arange(len(x))
        for start in range(0, len(x), step := self._runner.backward_size):
            for _ in range(SETTINGS.steering_steps):
                g = self._gradient(chunk := x[start : start + step], turns[start : start + step])
                chunk[:] = self._source.fitted(chunk + size * noise.smoothed(g))
        return x

    def _gradient(self, x: Array, turns: Array) -> Array:
        """Of the log-probability of the class whose turn it is, until that is clear."""
        feed = {(name := self._source.spec.name): np.concatenate(x)}
        y = self._forward.run(feed)[self._scores]
        chances = softmax(y.astype(np.float32).reshape(len(x), -1), 1)
        wanted = np.arange(chances.shape[1]) == (turns * 7919 % chances.shape[1])[:, None]
        seed = (wanted - chances) * (chances[wanted] < 0.9)[:, None]
        found, _ = self._backward.run(feed | {f"{self._scores}/seed": seed.reshape(y.shape)})
        return solve.finite(found.get(name, 0 * feed[name])).reshape(x.shape)
