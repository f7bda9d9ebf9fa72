"""Adam, with each tensor's step in proportion to its size and decaying linearly to zero."""

from collections.abc import Mapping

import numpy as np

from ..arrays import Array

BETA1, BETA2 = 0.9, 0.99


class Adam:
    def __init__(self, values: Mapping[str, Array], rates: Mapping[str, float], steps: int) -> None:
        self.values = {name: np.array(value, np.float32) for name, value in values.items()}
        self._rates, self._steps, self._done = rates, steps, 0
        self._first = {name: np.zeros_like(value) for name, value in self.values.items()}
        self._second = {name: np.zeros_like(value) for name, value in self.values.items()}

    def step(self, gradients: Mapping[str, Array]) -> None:
        self._done += 1
        done = self._done
        warm_up = min(1, done / min(30, self._steps / 8))
        # The moments are kept without their (1 − β) factors, which saves two passes over each tensor.
        correction = (1 - BETA1) / (1 - BETA1**done) * ((1 - BETA2**done) / (1 - BETA2)) ** 0.5
        schedule = warm_up * (1 - (done - 1) / self._steps) * correction
        for name, gradient in gradients.items():
            first, second = self._first[name], self._second[name]
            first *= BETA1
            first += gradient
            first += 1e-20  # keeps the moments of unused weights out of the slow subnormal range
            second *= BETA2
            second += (change := np.square(gradient, order="C"))
            second += 1e-20
            np.divide(first, np.sqrt(second, out=change), out=change)
            change *= self._rates[name] * schedule
            self.values[name] -= change
