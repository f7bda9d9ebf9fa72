"""Adam (Kingma and Ba, 2015) on one flat vector, with a step size for each element."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from ..arrays import Array

BETA1 = 0.9  # the decay of the running mean of the gradient
BETA2 = 0.99  # the decay of the running mean of its square
EPSILON_SQUARED = 1e-24  # added under the square root, so that nothing is divided by zero
GRADIENT_OFFSET = 1e-15  # keeps the moments of unused weights out of the slow subnormal range
CHUNK = 2**16  # elements updated together, so that all the passes over them stay in the cache
LEAST_SHARED = 2 * CHUNK  # a vector up to this long is not worth sharing out among threads

type Mapper = Callable[..., Iterator[Any]]  # the built-in `map`, or that of a thread pool


class Adam:
    """The optimiser's state for the vector `values`, which it updates in place.

    `sizes` is as long as `values`, and multiplies the learning rate of each element.
    """

    def __init__(self, values: Array, sizes: Array) -> None:
        self.values = values
        self._sizes = sizes
        self._steps_done = 0
        # The moments are kept without their (1 − β) factors, which saves two passes.
        self._first_moment = np.zeros_like(values)
        self._second_moment = np.zeros_like(values)

    def step(self, gradients: Sequence[Array], rate: float, apply: Mapper = map) -> None:
        """Descend the sum of the `gradients`, which are overwritten. `apply` may share the work out among threads."""
        self._steps_done += 1
        first_correction = (1 - BETA1) / (1 - BETA1**self._steps_done)
        second_correction = (1 - BETA2**self._steps_done) / (1 - BETA2)
        rate *= first_correction * second_correction**0.5

        if len(self.values) <= LEAST_SHARED:
            apply = map
        starts = range(0, len(self.values), CHUNK)
        list(apply(partial(self._update_chunk, gradients, rate), starts))

    def _update_chunk(self, gradients: Sequence[Array], rate: float, start: int) -> None:
        """Update the chunk that begins at `start`. The first gradient's memory holds every intermediate result."""
        chunk = slice(start, start + CHUNK)
        gradient = gradients[0][chunk]
        for other in gradients[1:]:
            gradient += other[chunk]
        gradient += GRADIENT_OFFSET

        first_moment = self._first_moment[chunk]
        first_moment *= BETA1
        first_moment += gradient
        second_moment = self._second_moment[chunk]
        second_moment *= BETA2
        second_moment += np.square(gradient, out=gradient)

        update = np.sqrt(second_moment + EPSILON_SQUARED, out=gradient)
        np.divide(first_moment, update, out=update)
        update *= self._sizes[chunk]
        update *= rate
        self.values[chunk] -= update
