"""Makes inputs for an autoencoder from its own outputs.

It rebuilds only inputs like those that it was trained on. On noise its outputs are far from its inputs, so a loss that
would swamp the real reconstruction error looks small there. Its outputs, however, are like its real inputs.
"""

from math import prod

import numpy as np

from ...arrays import Array, Store
from ...methods.solve import finite
from ...runtime.layerwise import LayerwiseRunner
from ...runtime.samples import Samples
from ...settings import SETTINGS
from ..variations import stored
from .synthesis import Synthesiser

TRIALS = 32  # samples that show whether the model rebuilds its own outputs


class Echo:
    def __init__(self, maker: Synthesiser, input_name: str, output_name: str) -> None:
        self._maker = maker
        self._input = input_name
        self._output = output_name
        self._store = Store()

    @classmethod
    def find(cls, maker: Synthesiser) -> Echo | None:
        """An output that nearly copies an input when it is fed back as that input, though it does not copy noise."""
        seen = maker.structure.seen
        for source in maker.numbers:
            for name in filter(seen.is_float, maker.structure.net.outputs):
                if prod(seen.shape[name]) == prod(source.shape) > 1:
                    echo = cls(maker, source.spec.name, name)
                    noise = maker.draw(TRIALS, "echo")
                    if not echo._copies(noise) and echo._copies(echo.once(noise)):
                        return echo
        return None

    def __call__(self, samples: Samples) -> Samples:
        """The `samples` after several passes, each of which brings them nearer to what the model rebuilds best."""
        for _ in range(SETTINGS.echoes):
            samples = self.once(samples)
        return samples

    def once(self, samples: Samples) -> Samples:
        """The `samples`, with the output in the place of the input."""
        batches = self._maker.runner.batches(samples)
        runs = LayerwiseRunner(self._maker.runner.engine, self._maker.structure.net, batches, [self._output])
        blocks = []
        for batch, values in zip(batches, runs.fetch([self._output])):
            feed = Samples(batch.items).stacked()
            x = feed[self._input]
            feed[self._input] = finite(values[self._output].astype(x.dtype)).reshape(x.shape)
            blocks.append(stored(feed, self._store))
        return Samples.of(blocks)

    def _copies(self, samples: Samples) -> bool:
        x, y = self._rows(samples), self._rows(self.once(samples))
        return bool((y - x).var(0).sum() < SETTINGS.copy_share * y.var(0).sum())

    def _rows(self, samples: Samples) -> Array:
        return samples.stacked()[self._input].reshape(len(samples), -1).astype(np.float64)
