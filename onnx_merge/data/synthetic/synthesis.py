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
from ..variations import is_flag, stored, vary
from .sources import Integers, Numbers
from .steering import Steering


class Synthesiser:
    def __init__(self, structure: Structure, runner: Runner, inputs: Sequence[Input], scores: str | None, seed: int):
        """`scores` is the value that may hold one score for each class."""
        self.structure, self.runner, self.scores, self.seed, self._store = structure, runner, scores, seed, Store()
        self.sources: dict[str, Numbers | Integers] = {}
        for spec in inputs:
            example = runner.example[spec.name]
            if tokens.is_derived(spec, list(inputs)) or not example.size or example.dtype.kind not in "fiub":
                continue
            make = Numbers if spec.dtype.kind == "f" else Integers.of
            self.sources[spec.name] = make(structure, spec, example.shape)
        self.numbers = [source for source in self.sources.values() if isinstance(source, Numbers)]

    @property
    def is_tabular(self) -> bool:
        """Whether every input is a row of numbers: no image, and no tokens."""
        return all(isinstance(source, Numbers) and not source.is_signal for source in self.sources.values())

    @property
    def guesses(self) -> list[str]:
        """What was assumed of each input, in words."""
        found, rng = [], generator(self.seed, "guesses")
        for source in self.sources.values():
            spec, shape = source.spec, list(source.shape)
            size = f"shape {shape}" + (
                " (--input-shape sets another)" if None in spec.dims[1:] and not spec.shape else ""
            )
            if isinstance(source, Numbers):
                x = source.draw(rng, SETTINGS.trial_samples).astype(float)
                level = f"mean {x.mean():.2g}, deviation {x.std():.2g} ({source.level.reason})"
                found.append(f"'{spec.name}' has {size}, and is {source.kind}, {level}")
            else:
                found.append(f"'{spec.name}' has {size}, and holds {source.kind}")
        return found

    def draw(self, count: int, purpose: str, checking: bool = False) -> Samples:
        rng = generator(self.seed, purpose)
        return self._in_chunks(
            count,
            lambda size: self._completed({n: s.draw(rng, size, checking) for n, s in self.sources.items()}, size, rng),
        )

    def families(self, count: int, purpose: str) -> list[Samples]:
        """Samples unlike those of `draw` and unlike each other, since any one guess of the real inputs may be wrong.

        They are skewed or of another texture; wider; one-sided; and, unless they are signals, uncorrelated.
        """
        rng = generator(self.seed, purpose)
        changes: list[Callable[[Array], Array]] = [lambda x: 2.5 * x, lambda x: 2 * np.maximum(x, 0)]
        changes += [lambda x: x.std(0) * rng.standard_normal(x.shape, np.float32)] * self.is_tabular

        def make(change: Callable[[Array], Array], size: int) -> Feed:
            feed = {name: source.draw(rng, size) for name, source in self.sources.items()}
            for source in self.numbers:
                x = feed[source.spec.name].astype(np.float32)
                mean = x.mean(0) if source.entry.normalises and size > 8 else x.mean()
                feed[source.spec.name] = source.fitted(mean + change(x - mean))
            return self._completed(feed, size, rng)

        others = [self._in_chunks(count, partial(make, change)) for change in changes if self.numbers]
        return [self.draw(count, f"{purpose} skewed", checking=True), *others]

    def white(self, count: int) -> Samples:
        """`N(0, I)`, as the paper's methods take it; uniform where a range is given."""
        rng = generator(self.seed, "white")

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

    def around(self, real: Samples, count: int, purpose: str) -> Samples:
        """Variations of the `real` samples, with noise of the model's kind: the fewer they are, the more."""
        result, rng, most = Samples([]), generator(self.seed, purpose), 13 / max(len(real), 100) ** 0.5

        def make(alike: Samples, size: int) -> Feed:
            first, second = (alike[rng.integers(len(alike), size=size)].stacked() for _ in range(2))
            feed = vary(first, second, rng)
            for source in self.numbers:
                x = feed[source.spec.name].astype(np.float32)
                if x.shape[1:] == source.shape and not is_flag(source.spec.name, x):
                    share = np.minimum(1, rng.uniform(0, most, (size, *[1] * len(source.shape)))).astype(np.float32)
                    x -= (mean := x.mean(0) if len(alike) > 1 else x.mean())
                    x = (
                        mean
                        + np.sqrt(1 - share**2) * x
                        + share * x.std(0 if len(alike) >= 16 else None) * source.deviations(rng, size)
                    )
                    feed[source.spec.name] = source.fitted(x)
            return feed

        for alike in real.alike():
            result += self._in_chunks(count * len(alike) // len(real), partial(make, alike))
        return result

    def steered(self, samples: Samples, count: int, purpose: str) -> Samples:
        """The samples, of which the first `count` are steered if the model is a classifier of one signal."""
        if not (self.scores and len(self.runner.example) == len(self.numbers) == 1 and self.numbers[0].is_signal):
            return samples
        announce("Making inputs of every class")
        steer, name = Steering(self.runner, self.structure.net, self.numbers[0], self.scores), self.numbers[0].spec.name
        rng, rows = generator(self.seed, f"steering {purpose}"), iter(range(count := min(count, len(samples))))
        made = self._in_chunks(
            count, lambda size: {name: steer(samples[list(islice(rows, size))].stacked()[name], rng)}
        )
        return made + samples[count:]

    def _completed(self, feed: Feed, count: int, rng: np.random.Generator) -> Feed:
        """Add the inputs that have no source. Masks get lengths of their own."""
        for name, example in self.runner.example.items():
            if name not in feed:
                feed[name] = np.repeat(example[None], count, 0)
                if is_mask(name):
                    length = example.shape[-1]
                    feed[name] *= np.arange(length) < rng.integers(length // 3 + 1, length + 1, (count, 1, 1))
        return {name: feed[name] for name in self.runner.example}

    def _in_chunks(self, count: int, make: Callable[[int], Feed]) -> Samples:
        step = max(1, SETTINGS.memory // 32 // max(1, sum(x.nbytes for x in self.runner.example.values())))
        sizes = [min(step, count - start) for start in range(0, count, step)]
        return Samples.of([stored(make(size), self._store) for size in sizes])
