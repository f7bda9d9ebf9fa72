"""Matches the user's labels with one of the model's outputs."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from math import prod

import numpy as np

from ..arrays import Array, is_float
from ..errors import DataError
from ..graph.core.net import Net
from ..runtime.layerwise import LayerwiseRunner
from ..runtime.runner import Runner
from ..runtime.samples import Batch, Block, Samples
from ..settings import SETTINGS
from . import chance, class_names
from .judge import Reference
from .pairing import MARK
from .parts import Part
from .readings import NO_LABEL, Reader, Reading
from .task import Values

LEAST_EXAMINED = 8  # samples, however large their outputs


@dataclass(frozen=True)
class Labels:
    """Classes, which `part` gives scores for; or else targets, which the graph output `name` predicts."""

    name: str
    part: Part | None
    of: dict[tuple[Block, int], Array]  # by sample that has any: a class or NO_LABEL for each decision, or its targets
    tags: int = 0  # the part's channels, where each is a decision of its own between no and yes


def match(runner: Runner, net: Net, parts: list[Part], samples: Samples, logit: bool) -> Labels:
    """The labels of `samples`, for the output that predicts them best of those that they fit in size and kind.

    With `logit`, a lone value is the score of two classes, though no Sigmoid follows. What was decided goes in
    `samples.used` and `samples.skipped`, for the summary.
    """
    names = [*net.outputs, *(part.name for part in parts)]
    (example,) = LayerwiseRunner(runner.engine, net, [Batch.of(runner.example)], names).fetch(names)
    shapes = {name: y.shape for name, y in example.items() if isinstance(y, np.ndarray) and is_float(y.dtype)}
    assert samples.labels is not None
    size = samples.labels[0].size
    candidates = [part.name for part in parts if size in (part.cells, prod(shapes[part.name]))]
    candidates += [name for name in net.outputs if name in shapes and prod(shapes[name]) == size]

    room = SETTINGS.memory // (16 * max(sum(prod(shapes[name]) for name in candidates), 1))
    examined = samples[: max(room, LEAST_EXAMINED)]
    reference = cache(lambda: Reference(runner.engine, net, candidates, runner.batches(examined)))

    def outputs() -> tuple[Array, Iterator[Values]]:
        places = {item: at for at, item in enumerate(samples.items)}
        return np.array([places[item] for item in reference().items]), iter(reference())

    reader = Reader(samples, class_names.held_by(net), outputs)
    readings, faults = _readings(reader, net, parts, shapes, logit)
    if not readings and not faults:
        sizes = ", ".join(f"'{name}' {list(shapes[name])}" for name in net.outputs if name in shapes)
        raise DataError(
            f"each sample has {size:,} {'class names' if reader.named else 'labels'}, which fits no output ({sizes}); "
            "for other kinds of score, pass score= to the library"
        )
    reading = _best(reader, readings, faults)
    if len(readings) + len(faults) > 1:
        samples.used.append(
            f"the labels for '{_output_after(net, reading.name, parts)}' (the output that they fit best)"
        )
    samples.used += reading.notes
    return _by_sample(reading, samples)


def _readings(
    reader: Reader, net: Net, parts: list[Part], shapes: dict[str, tuple[int, ...]], logit: bool
) -> tuple[list[Reading], list[DataError]]:
    """Every way to read the labels, and why they are no classes of the other parts of their size."""
    readings = []
    faults = []
    scores = set()  # the parts that hold scores of classes, so that their outputs predict no targets
    # Known scores come first, then the narrowest: those are the likeliest to be what a faulty label was meant for.
    for part in sorted(parts, key=lambda part: (part.link is None, prod(shapes[part.name]))):
        try:
            reading = reader.as_classes(part, shapes[part.name], logit)
        except DataError as fault:
            faults.append(fault)
            if prod(shapes[part.name]) == reader.size:
                scores.add(_own_name(net, part.name))
            continue
        if reading:
            readings.append(reading)
            scores.add(_own_name(net, part.name))
    for name in net.outputs:
        if name in shapes and scores.isdisjoint(_made_of(net, name, parts)):
            reading = reader.as_targets(name, shapes[name])
            if reading:
                readings.append(reading)
    return readings, faults


def _best(reader: Reader, readings: list[Reading], faults: list[DataError]) -> Reading:
    """The reading that the original does best on. If it does well on none, a fault is the likelier cause."""
    if len(readings) == 1 and not faults:
        return readings[0]
    skills = [reader.skill(reading) for reading in readings]
    if faults and max(skills, default=0) <= chance.LEAST_SKILL:
        raise faults[0]
    return readings[int(np.argmax(skills))]


def _by_sample(reading: Reading, samples: Samples) -> Labels:
    """Samples without any label are fitted on, but not scored."""
    truth = reading.truth.reshape(len(samples), -1)
    missing = (truth == NO_LABEL) if reading.part else np.zeros(truth.shape, bool)
    if missing.all():
        raise DataError("every label is a code for 'no label', such as -1; give the samples their classes")
    if missing.any():
        samples.skipped.append(f"{missing.sum():,} of {missing.size:,} labels in the score (they mean 'no label')")
    of = {samples.items[at]: truth[at] for at in np.flatnonzero(~missing.all(1))}
    return Labels(reading.name, reading.part, of, reading.tags)


def _made_of(net: Net, output: str, parts: list[Part]) -> set[str]:
    """A graph output, and the values that it is computed from, back to the nearest parts."""
    names = {_own_name(net, part.name) for part in parts}
    return {output, *(name for node in net.upstream([output], names.__contains__) for name in node.reads)}


def _output_after(net: Net, name: str, parts: list[Part]) -> str:
    """The graph output that a user knows a value by."""
    own = _own_name(net, name)
    return next((output for output in net.outputs if own in _made_of(net, output, parts)), own)


def _own_name(net: Net, name: str) -> str:
    """The model's own value, for the copy that a pairing of two models judges."""
    node = net.source(name)
    return node.inputs[0] if node and MARK in name else name
