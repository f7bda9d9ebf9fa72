"""Makes inputs for an autoencoder from its own outputs.

An autoencoder rebuilds only inputs like those that it was trained on. On noise its outputs are far from its inputs, so
a loss that would swamp the real reconstruction error looks small there. Its outputs, however, are like its real inputs.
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

TRIAL_SAMPLES = 32  # enough to show whether the model rebuilds its own outputs


class AutoencoderFeedback:
    """Feeds an autoencoder's output back as its input. Call it on samples to make them like the real inputs."""

    def __init__(self, synthesiser: Synthesiser, input_name: str, output_name: str) -> None:
        self._runner = synthesiser.runner
        self._net = synthesiser.structure.net
        self._input = input_name
        self._output = output_name
        self._store = Store()

    @classmethod
    def find(cls, synthesiser: Synthesiser) -> AutoencoderFeedback | None:
        """Return the feedback for a model that is an autoencoder, and None for any other.

        It is one if an output does not copy noise, but nearly copies itself when it is fed back as an input.
        """
        structure = synthesiser.structure
        float_outputs = [name for name in structure.net.outputs if structure.seen.is_float(name)]
        for source in synthesiser.float_sources:
            size = prod(source.shape)
            for name in float_outputs:
                if size > 1 and prod(structure.seen.shape[name]) == size:
                    echo = cls(synthesiser, source.spec.name, name)
                    noise = synthesiser.draw(TRIAL_SAMPLES, "echo")
                    if not echo._rebuilds(noise) and echo._rebuilds(echo._feed_back(noise)):
                        return echo
        return None

    def __call__(self, samples: Samples) -> Samples:
        """Return the samples after several passes, each of which brings them nearer to what the model rebuilds best."""
        for _ in range(SETTINGS.echoes):
            samples = self._feed_back(samples)
        return samples

    def _feed_back(self, samples: Samples) -> Samples:
        """Return the samples with the model's output in the place of the input."""
        batches = self._runner.batches(samples)
        layerwise = LayerwiseRunner(self._runner.engine, self._net, batches, [self._output])
        blocks = []
        for batch, values in zip(batches, layerwise.fetch([self._output])):
            feed = Samples(batch.items).stacked()
            x = feed[self._input]
            feed[self._input] = finite(values[self._output].astype(x.dtype)).reshape(x.shape)
            blocks.append(stored(feed, self._store))
        return Samples.of(blocks)

    def _rebuilds(self, samples: Samples) -> bool:
        """Whether the output is nearly a copy of the input, on these samples."""
        x = self._input_matrix(samples)
        y = self._input_matrix(self._feed_back(samples))
        return bool((y - x).var(0).sum() < SETTINGS.copy_share * y.var(0).sum())

    def _input_matrix(self, samples: Samples) -> Array:
        return samples.stacked()[self._input].reshape(len(samples), -1).astype(np.float64)
