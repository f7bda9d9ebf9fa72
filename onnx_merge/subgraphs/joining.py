"""Turns a model's samples into those of its flat net, which takes one for each route side by side, and back."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial

from ..arrays import Array, Feed
from ..data.calibration import Calibration
from ..runtime.resizing import resized
from ..runtime.samples import Block, Samples
from .routes import Routes, is_switch
from .view import SampleMapping

LEAST_VALIDATION_PER_ROUTE = 8  # a route with fewer takes some of the fitting samples


class FlatSampleMapping(SampleMapping):
    """Joins a sample of each route into one of the flat net, and parts those again. See `SampleMapping`."""

    def __init__(self, routes: Routes, flat_name: Callable[[str, int], str]) -> None:
        """`flat_name` gives the flat name of an input on a route."""
        self._routes = routes
        self._flat_name = flat_name
        self._numbers = range(len(routes.found))

    def adapt(self, data: Calibration) -> None:
        """Each split of the real samples is joined on its own, so that no held-out one is fitted on."""
        self._real = replace(data)
        data.validation = self._joined(data.validation, spare=data.fitting)
        data.fitting = self._joined(data.fitting)
        data.test = self._joined(data.test)
        self._adapted = {*data.fitting.items, *data.validation.items}

    def model_samples(self, data: Calibration) -> Calibration:
        return replace(
            self._real,
            fitting=self._real.fitting + self._made_since(data.fitting),
            validation=self._real.validation + self._made_since(data.validation),
            families=[self._parted(family, self._numbers) for family in data.families],
            guesses=data.guesses,
            texts=data.texts,
        )

    def borrowed(self, data: Calibration) -> list[Samples]:
        if len(self._numbers) == 1 or not data.test:
            return []
        missing = [number for number in self._numbers if not self._routes.taking(number, self._real.test)]
        return [self._parted(data.test, [number]) for number in missing]

    def _made_since(self, samples: Samples) -> Samples:
        """Return the model's samples for those of the flat net that were added after `adapt`."""
        return self._parted(Samples(item for item in samples.items if item not in self._adapted), self._numbers)

    def _joined(self, samples: Samples, spare: Samples | None = None) -> Samples:
        """Return samples of the flat net for some of the model. A route with fewer samples than another repeats them.

        The loss leaves out what does not vary, so a rare route takes some of the `spare` ones. One that is still left
        with a single sample or none borrows those of the others.
        """
        if len(self._numbers) == 1 or not samples:
            return samples
        by_route = []
        for number in self._numbers:
            own = self._routes.taking(number, samples)
            lacking = LEAST_VALIDATION_PER_ROUTE - len(own)
            if spare and lacking > 0:
                own += self._routes.taking(number, spare)[:lacking]
            by_route.append(own if len(own) > 1 else Samples([]))
        count = max(len(own or samples) for own in by_route)
        return Samples.of(self._joined_block(by_route, samples, index) for index in range(count))

    def _joined_block(self, by_route: list[Samples], borrowable: Samples, index: int) -> Block:
        """Return one sample of the flat net, made of the sample at this `index` on each route."""
        reads: list[Callable[[], Feed]] = []
        shapes = {}
        for number, (route, own) in enumerate(zip(self._routes.found, by_route)):
            if own:
                sample = own[[index % len(own)]]
                reads.append(sample.feed)
                block, _ = sample.items[0]
                route_shapes = block.shapes
            else:
                sample = borrowable[[index % len(borrowable)]]
                reads.append(partial(_changed_like, sample, route.example))
                route_shapes = {name: x.shape for name, x in route.example.items()}
            for name, shape in route_shapes.items():
                shapes[self._flat_name(name, number)] = shape
        return Block(1, shapes, partial(self._read_side_by_side, reads))

    def _read_side_by_side(self, reads: list[Callable[[], Feed]], rows: Array) -> Feed:
        feed = {}
        for number, read in enumerate(reads):
            for name, x in read().items():
                feed[self._flat_name(name, number)] = x[None].repeat(len(rows), 0)
        return feed

    def _parted(self, samples: Samples, numbers: Sequence[int]) -> Samples:
        """Return a sample of the model for each sample of the flat net and each of some routes."""
        route_block = cache(self._route_block)  # so that the samples of one block stay in one
        return Samples((route_block(block, number), row) for block, row in samples.items for number in numbers)

    def _route_block(self, block: Block, number: int) -> Block:
        """Return one route's inputs of a block, under the model's names."""
        flat_names = {name: self._flat_name(name, number) for name in self._routes.found[number].example}

        def read(rows: Array) -> Feed:
            feed = block.read(rows)
            return {name: feed[flat_name] for name, flat_name in flat_names.items()}

        return Block(block.count, {name: block.shapes[flat_name] for name, flat_name in flat_names.items()}, read)


def _changed_like(sample: Samples, example: Feed) -> Feed:
    """Return the feed of a sample at the sizes of a route's example, and with its switches."""
    feed = sample.feed()
    return {name: x if is_switch(x) else resized(feed[name], x.shape) for name, x in example.items()}
