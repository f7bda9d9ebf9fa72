"""Makes the inputs for a run that has no data, or too little."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import islice

import numpy as np

from ...arrays import Array, Feed, Store, generator
from ...graph.core.inputs import Input
from ...graph.units.groups import Structure
from ...progress import announce
from ...runtime.masks import is_mask
from ...runtime.runner import Runner
from ...runtime.samples import Samples
from ...settings import SETTINGS
from .. import tokens
from ..variations import is_flag, per_sample, stored, vary
from .sources import FloatSource, IntegerSource
from .steering import Steering

CHUNKS_IN_MEMORY = 32  # a chunk of samples takes this fraction of the memory cap, since making it takes many copies

# Statistics of each element need enough samples; with fewer, one figure serves for all elements.
MIN_SAMPLES_FOR_MEANS = 9
MIN_SAMPLES_FOR_DEVIATIONS = 16

# The most noise in a variation of n real samples is `NOISE_SCALE / √n` of its deviation, with n at least 100.
NOISE_SCALE = 13
MIN_SAMPLES_FOR_NOISE = 100

Distortion = Callable[[Array], Array]  # changes the distribution of centred samples `[samples, *shape]`


class Synthesiser:
    """Makes samples for all inputs of a model.

    `scores` is the value that may hold one score for each class. The `purpose` that a method takes names its stream of
    random numbers, so that samples made for one purpose do not depend on what was made for another.
    """

    def __init__(
        self, structure: Structure, runner: Runner, inputs: Sequence[Input], scores: str | None, seed: int
    ) -> None:
        self.structure = structure
        self.runner = runner
        self.inputs = inputs
        self.scores = scores
        self.seed = seed
        self._store = Store()
        # Masks, caches, strings and empty inputs have no source. `_complete` adds them to each feed.
        self.sources: dict[str, FloatSource | IntegerSource] = {}
        for spec in inputs:
            example = runner.example[spec.name]
            if tokens.is_derived(spec, list(inputs)) or not example.size or example.dtype.kind not in "fiub":
                continue
            if spec.dtype.kind == "f":
                self.sources[spec.name] = FloatSource(structure, spec, example.shape)
            else:
                self.sources[spec.name] = IntegerSource.of(structure, spec, example.shape)
        self.float_sources = [source for source in self.sources.values() if isinstance(source, FloatSource)]

    @property
    def is_tabular(self) -> bool:
        """Whether every input is a row of numbers: no image, and no tokens."""
        return all(isinstance(source, FloatSource) and not source.is_signal for source in self.sources.values())

    @property
    def guesses(self) -> list[str]:
        """What was assumed of each input, in words for the report."""
        rng = generator(self.seed, "guesses")
        return [_describe(source, rng) for source in self.sources.values()]

    def draw(self, count: int, purpose: str, checking: bool = False) -> Samples:
        """Make samples from the sources' distribution for fitting or, with `checking`, from that for checking."""
        rng = generator(self.seed, purpose)

        def make(size: int) -> Feed:
            feed = {name: source.draw(rng, size, checking) for name, source in self.sources.items()}
            return self._complete(feed, size, rng)

        return self._in_chunks(count, make)

    def families(self, count: int, purpose: str) -> list[Samples]:
        """Make `count` samples from each of several distributions, since any one guess of the real inputs may be wrong.

        All differ from the distribution for fitting. The first is skewed or has another texture. With float inputs,
        there follow a wider one, a one-sided one and, for tabular inputs, an uncorrelated one.
        """
        rng = generator(self.seed, purpose)

        def wider(x: Array) -> Array:
            return 2.5 * x

        def one_sided(x: Array) -> Array:
            return 2 * np.maximum(x, 0)

        def uncorrelated(x: Array) -> Array:
            return x.std(0) * rng.standard_normal(x.shape, np.float32)

        distortions: list[Distortion] = []
        if self.float_sources:
            distortions += [wider, one_sided]
            if self.is_tabular:
                distortions.append(uncorrelated)
        distorted = [self._in_chunks(count, partial(self._distorted, distort, rng)) for distort in distortions]
        return [self.draw(count, f"{purpose} skewed", checking=True), *distorted]

    def white(self, count: int) -> Samples:
        """Make samples from `N(0, I)`, as the paper's methods take them; uniform ones where a range is given."""
        rng = generator(self.seed, "white")

        def make(size: int) -> Feed:
            feed = {name: _white_noise(source, size, rng) for name, source in self.sources.items()}
            return self._complete(feed, size, rng)

        return self._in_chunks(count, make)

    def around(self, real: Samples, count: int, purpose: str) -> Samples:
        """Make about `count` variations of the `real` samples, with more synthetic noise the fewer those are."""
        rng = generator(self.seed, purpose)
        max_noise = NOISE_SCALE / max(len(real), MIN_SAMPLES_FOR_NOISE) ** 0.5
        result = Samples([])
        for group in real.grouped_by_shape():
            group_count = count * len(group) // len(real)
            result += self._in_chunks(group_count, partial(self._noisy_variations, group, max_noise, rng))
        return result

    def steered(self, samples: Samples, count: int, purpose: str) -> Samples:
        """Return the samples with the first `count` steered towards classes, if the model classifies one signal."""
        has_one_float_input = len(self.runner.example) == 1 and len(self.float_sources) == 1
        if not (self.scores and has_one_float_input and self.float_sources[0].is_signal):
            return samples
        announce("Making inputs of every class")
        source = self.float_sources[0]
        name = source.spec.name
        steering = Steering(self.runner, self.structure.net, source, self.scores)
        rng = generator(self.seed, f"steering {purpose}")
        count = min(count, len(samples))
        remaining = iter(samples.items)

        def steer_next(size: int) -> Feed:
            chunk = Samples(islice(remaining, size))
            return {name: steering.steer(chunk.stacked()[name], rng)}

        return self._in_chunks(count, steer_next) + samples[count:]

    def _distorted(self, distort: Distortion, rng: np.random.Generator, size: int) -> Feed:
        """Draw `size` samples, and distort each float input about its mean."""
        feed = {name: source.draw(rng, size) for name, source in self.sources.items()}
        for source in self.float_sources:
            x = feed[source.spec.name].astype(np.float32)
            has_mean_per_element = source.entry.normalises and size >= MIN_SAMPLES_FOR_MEANS
            mean = x.mean(0) if has_mean_per_element else x.mean()
            feed[source.spec.name] = source.clip(mean + distort(x - mean))
        return self._complete(feed, size, rng)

    def _noisy_variations(self, real: Samples, max_noise: float, rng: np.random.Generator, size: int) -> Feed:
        """Make `size` variations of `real` samples of one shape, and replace part of their variance by noise."""
        originals = real[rng.integers(len(real), size=size)].stacked()
        partners = real[rng.integers(len(real), size=size)].stacked()
        feed = vary(originals, partners, rng)
        for source in self.float_sources:
            name = source.spec.name
            x = feed[name].astype(np.float32)
            if x.shape[1:] != source.shape or is_flag(name, x):
                continue
            noise_shares = np.minimum(1, rng.uniform(0, max_noise, size)).astype(np.float32)
            share = per_sample(noise_shares, x)
            mean = x.mean(0) if len(real) > 1 else x.mean()
            x -= mean
            deviation = x.std(0) if len(real) >= MIN_SAMPLES_FOR_DEVIATIONS else x.std()
            x = mean + np.sqrt(1 - share**2) * x + share * deviation * source.perturbations(rng, size)
            feed[name] = source.clip(x)
        return feed

    def _complete(self, feed: Feed, count: int, rng: np.random.Generator) -> Feed:
        """Add the inputs that have no source, as copies of the example's. Each mask is cut to a random length."""
        for name, example in self.runner.example.items():
            if name in feed:
                continue
            feed[name] = np.repeat(example[None], count, 0)
            if is_mask(name):
                full_length = example.shape[-1]
                lengths = rng.integers(full_length // 3 + 1, full_length + 1, (count, 1, 1))
                feed[name] *= np.arange(full_length) < lengths
        return {name: feed[name] for name in self.runner.example}

    def _in_chunks(self, count: int, make: Callable[[int], Feed]) -> Samples:
        """Make and store `count` samples, a few at a time. `make(size)` returns arrays `[size, *shape]`."""
        sample_bytes = sum(x.nbytes for x in self.runner.example.values())
        chunk_size = max(1, SETTINGS.memory // CHUNKS_IN_MEMORY // max(1, sample_bytes))
        sizes = [min(chunk_size, count - start) for start in range(0, count, chunk_size)]
        return Samples.of([stored(make(size), self._store) for size in sizes])


def _describe(source: FloatSource | IntegerSource, rng: np.random.Generator) -> str:
    spec = source.spec
    text = f"'{spec.name}' has shape {list(source.shape)}"
    if None in spec.dims[1:] and not spec.shape:
        text += " (--input-shape sets another)"
    if isinstance(source, IntegerSource):
        return f"{text}, and holds {source.description}"
    x = source.draw(rng, SETTINGS.trial_samples).astype(float)
    return f"{text}, and is {source.description}, mean {x.mean():.2g}, deviation {x.std():.2g} ({source.level.reason})"


def _white_noise(source: FloatSource | IntegerSource, count: int, rng: np.random.Generator) -> Array:
    if isinstance(source, IntegerSource):
        return source.draw(rng, count)
    spec = source.spec
    shape = (count, *source.shape)
    if spec.bounds:
        return rng.uniform(*spec.bounds, shape).astype(spec.dtype)
    return rng.standard_normal(shape, np.float32).astype(spec.dtype)
