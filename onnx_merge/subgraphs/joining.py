"""Turns a model's samples into those of its flat net, which takes one for each route, and back."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import cache, partial

from ..arrays import Array, Feed
from ..data.calibration import Calibration
from ..runtime.resizing import resized
from ..runtime.samples import Block, Samples
from .routes import Routes, is_switch
from .view import SampleMapping

FEW = 8


class Joiner(SampleMapping):
    def __init__(self, routes: Routes, rename: Callable[[str, int], str]) -> None:
        """`rename` gives the flat name of an input on a route."""
        self._routes, self._rename, self._numbers = routes, rename, range(len(routes.found))

    def adapt(self, data: Calibration) -> None:
        """Join each share of the real samples on its own, so that no held-out one is fitted on."""
        self._real = replace(data)
        data.validation = self._joined(data.validation, spare=data.fitting)
        data.fitting, data.test = self._joined(data.fitting), self._joined(data.test)
        self._known = {*data.fitting.items, *data.validation.items}

    def model_samples(self, data: Calibration) -> Calibration:
        """The model's samples, for the flat net's `data`: the real ones as they were, and those made since."""
        made = [Samples(x for x in part.items if x not in self._known) for part in (data.fitting, data.validation)]
        fitting, validation, *families = (self._parted(samples, self._numbers) for samples in (*made, *data.families))
        real = replace(self._real, families=families, guesses=data.guesses)
        return replace(real, fitting=real.fitting + fitting, validation=real.validation + validation)

    def borrowed(self, data: Calibration) -> list[Samples]:
        """For each route that no held-out real sample takes, those samples changed to take it."""
        missing = [at for at in self._numbers if self._numbers[1:] and not self._routes.taking(at, self._real.test)]
        return [self._parted(data.test, [at]) for at in missing if data.test]

    def _joined(self, samples: Samples, spare: Samples | None = None) -> Samples:
        """A route with fewer samples repeats them.

        The loss leaves out what does not vary, so a rare route takes some of the `spare` ones, or borrows the others'.
        """
        if not (self._numbers[1:] and samples):
            return samples
        own, blocks = [self._routes.taking(number, samples) for number in self._numbers], []
        for number in (number for number in self._numbers if spare and len(own[number]) < FEW):
            own[number] += self._routes.taking(number, spare or samples)[: FEW - len(own[number])]
        own = [found if len(found) > 1 else found[:0] for found in own]
        for at in range(max(len(found or samples) for found in own)):
            reads, shapes = [], dict[str, tuple[int, ...]]()
            for number, (route, found) in enumerate(zip(self._routes.found, own)):
                one = found[[at % len(found)]] if found else samples[[at % len(samples)]]
                reads.append(one.feed if found else partial(_like, one, route.example))
                sizes = one.items[0][0].shapes if found else {name: x.shape for name, x in route.example.items()}
                shapes |= {self._rename(name, number): shape for name, shape in sizes.items()}
            blocks.append(Block(1, shapes, partial(self._side_by_side, reads)))
        return Samples.of(blocks)

    def _side_by_side(self, reads: list[Callable[[], Feed]], rows: Array) -> Feed:
        feeds = enumerate(read() for read in reads)
        return {self._rename(name, at): x[None].repeat(len(rows), 0) for at, feed in feeds for name, x in feed.items()}

    def _parted(self, samples: Samples, numbers: Iterable[int]) -> Samples:
        @cache
        def part(block: Block, number: int) -> Block:
            names = {name: self._rename(name, number) for name in self._routes.found[number].example}

            def read(rows: Array) -> Feed:
                feed = block.read(rows)
                return {name: feed[flat] for name, flat in names.items()}

            return Block(block.count, {name: block.shapes[flat] for name, flat in names.items()}, read)

        return Samples((part(block, number), row) for block, row in samples.items for number in numbers)


def _like(sample: Samples, example: Feed) -> Feed:
    """A sample at the sizes of the example, and with its switches."""
    feed = sample.feed()
    return {name: x if is_switch(x) else resized(feed[name], x.shape) for name, x in example.items()}
