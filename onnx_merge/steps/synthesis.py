"""Makes the inputs for a run that has no data, or too little."""

from collections.abc import Callable
from functools import partial
from itertools import islice

import numpy as np

from ..arrays import Array, Feed, Lazy, Shelf
from ..data import tokens
from ..data.samples import Block, Samples
from ..data.synthetic import Integers, Numbers
from ..data.variations import Variations
from .job import Job
from .steering import steering

TRIAL_SAMPLES = 8
CHUNK_BYTES = 2**24


class Synthesiser:
    def __init__(self, job: Job) -> None:
        self.job, self._shelf = job, Shelf(2**28)
        self.sources: dict[str, Numbers | Integers] = {}
        for spec in job.inputs:
            example = job.feeds[0][spec.name]
            if tokens.is_derived(spec, job.inputs) or not example.size or example.dtype.kind not in "fiub":
                continue
            make = Numbers if spec.dtype.kind == "f" else Integers.of
            self.sources[spec.name] = make(job.structure, spec, example.shape)
        self.numbers = [source for source in self.sources.values() if isinstance(source, Numbers)]

    @property
    def is_tabular(self) -> bool:
        """Whether every input is a row of numbers: no image, and no tokens."""
        return all(isinstance(source, Numbers) and not source.is_signal for source in self.sources.values())

    @property
    def guesses(self) -> list[str]:
        """What was assumed of each input, in words."""
        found, rng = [], self.job.rng("guesses")
        for spec in self.job.inputs:
            shape, source = list(self.job.feeds[0][spec.name].shape), self.sources.get(spec.name)
            size = f"shape {shape}" + (
                " (--input-shape sets another)" if None in spec.dims[1:] and not spec.shape else ""
            )
            if isinstance(source, Numbers):
                x = source.draw(rng, TRIAL_SAMPLES).astype(float)
                level = f"mean {x.mean():.2g}, deviation {x.std():.2g} ({source.level.reason})"
                found.append(f"'{spec.name}' has {size}, and is {source.kind}, {level}")
            elif source:
                found.append(f"'{spec.name}' has {size}, and holds {source.kind}")
        return found

    def draw(self, count: int, purpose: str, checking: bool = False) -> Samples:
        rng = self.job.rng(purpose)
        return self._in_chunks(
            count,
            lambda size: self._completed({n: s.draw(rng, size, checking) for n, s in self.sources.items()}, size, rng),
        )

    def white(self, count: int) -> Samples:
        """`N(0, I)`, as the paper's methods take it; uniform where a range is given."""
        rng = self.job.rng("white")

        def values(source: Numbers | Integers, size: int) -> Array:
            if isinstance(source, Integers):
                return source.draw(rng, size)
            shape, bounds = (size, *source.shape), source.spec.bounds
            return (rng.uniform(*bounds, shape) if bounds else rng.standard_normal(shape, np.float32)).astype(
                source.spec.dtype
            )

        return self._in_chunks(
            count, lambda size: self._completed({n: values(s, size) for n, s in self.sources.items()}, size, rng)
        )

    def around(self, real: Samples, count: int, known: int, purpose: str) -> Samples:
        """Variations of the `real` samples. The fewer real samples are `known`, the more noise they get."""
        result, rng = Samples([]), self.job.rng(purpose)
        for alike in real.alike():
            result += self._in_chunks(
                count * len(alike) // len(real), partial(Variations(alike, self.sources, known).draw, rng)
            )
        return result

    def steered(self, samples: Samples, count: int, purpose: str) -> Samples | None:
        """The first `count` samples alone, steered towards the classes; None where that does not apply."""
        if not count or len(samples.alike()) > 1:
            return None
        if (steer := steering(self.job, self.numbers, self.job.rng(f"steering {purpose}"))) is None:
            return None
        self.job.progress("Making inputs of every class", 0, 1)
        rows = iter(range(count))
        return self._in_chunks(count, lambda size: steer(samples[list(islice(rows, size))].stacked()))

    def _completed(self, feed: Feed, count: int, rng: np.random.Generator) -> Feed:
        """Add the inputs that have no source. Masks get lengths of their own."""
        for name, example in self.job.feeds[0].items():
            if name not in feed:
                feed[name] = np.repeat(example[None], count, 0)
                if tokens.is_mask(name):
                    length = example.shape[-1]
                    feed[name] *= np.arange(length) < rng.integers(length // 3 + 1, length + 1, (count, 1, 1))
        return {name: feed[name] for name in self.job.feeds[0]}

    def _in_chunks(self, count: int, make: Callable[[int], Feed]) -> Samples:
        step = max(1, CHUNK_BYTES // max(1, sum(x.nbytes for x in self.job.feeds[0].values())))
        blocks = []
        for size in (min(step, count - start) for start in range(0, count, step)):
            held = {name: self._shelf.keep(x) for name, x in make(size).items()}
            blocks.append(Block(size, {name: x.shape[1:] for name, x in held.items()}, partial(_rows, held)))
        return Samples.of(blocks)


def _rows(held: dict[str, Lazy], rows: Array) -> Feed:
    return {name: x.read()[rows] for name, x in held.items()}
