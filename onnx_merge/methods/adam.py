"""Adam (Kingma and Ba, 2015) on one flat vector, with a step size for each element."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from ..arrays import Array

BETA1, BETA2 = 0.9, 0.99
CHUNK = 2**16  # elements, so that all the passes over them stay in the cache


class Adam:
    def __init__(self, values: Array, sizes: Array) -> None:
        self.values, self._sizes, self._done = values, sizes, 0
        self._first, self._second = np.zeros_like(values), np.zeros_like(values)

    def step(self, gradients: Sequence[Array], rate: float, apply: Callable[..., Iterator[Any]] = map) -> None:
        """Descend the sum of the `gradients`, which are overwritten. `apply` may share the work out among threads."""
        self._done += 1
        # The moments are kept without their (1 − β) factors, which saves two passes.
        rate *= (1 - BETA1) / (1 - BETA1**self._done) * ((1 - BETA2**self._done) / (1 - BETA2)) ** 0.5

        def update(start: int) -> None:
            at = slice(start, start + CHUNK)
            g, first, second = gradients[0][at], self._first[at], self._second[at]
            for other in gradients[1:]:
                g += other[at]
            g += 1e-15  # keeps the moments of unused weights out of the slow subnormal range
            first *= BETA1
            first += g
            second *= BETA2
            second += np.square(g, out=g)
            np.divide(first, np.sqrt(second + 1e-24, out=g), out=g)
            g *= self._sizes[at]
            g *= rate
            self.values[at] -= g

        list((apply if len(self.values) > 2 * CHUNK else map)(update, range(0, len(self.values), CHUNK)))
