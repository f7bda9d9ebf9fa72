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
from .pairing import JUDGED_SUFFIX
from .parts import Part
from .readings import NO_LABEL, LabelInterpreter, Reading
from .reference import Reference
from .task import Values

LEAST_EXAMINED = 8  # samples, however large their outputs
BYTES_PER_VALUE = 16  # of an output that is examined: in float32, with copies

Shapes = dict[str, tuple[int, ...]]  # of float values for one sample, by name


@dataclass(frozen=True)
class Labels:
    """The user's labels: classes, which `part` gives scores for, or else targets, which the output `name` predicts."""

    name: str
    part: Part | None
    of: dict[tuple[Block, int], Array]  # by sample that has any: a class or NO_LABEL for each decision, or its targets
    tags: int = 0  # how many channels the part has, where each is a decision of its own between no and yes


def match(runner: Runner, net: Net, parts: list[Part], samples: Samples, logit: bool) -> Labels:
    """Return the labels of `samples`, for the output that predicts them best among those of their size and kind.

    With `logit`, a lone value is the score of two classes, though no Sigmoid follows. What was decided is added to
    `samples.used` and `samples.skipped`, for the summary.
    """
    shapes = _float_shapes(runner, net, parts)
    interpreter = _interpreter(runner, net, parts, shapes, samples)
    readings, faults = _readings(interpreter, net, parts, shapes, logit)
    if not readings and not faults:
        noun = "class names" if interpreter.named else "labels"
        sizes = ", ".join(f"'{name}' {list(shapes[name])}" for name in net.outputs if name in shapes)
        raise DataError(
            f"each sample has {interpreter.size:,} {noun}, which fits no output ({sizes}); "
            "for other kinds of score, pass score= to the library"
        )
    reading = _best(interpreter, readings, faults)
    if len(readings) + len(faults) > 1:
        output = _output_after(net, reading.name, parts)
        samples.used.append(f"the labels for '{output}' (the output that they fit best)")
    samples.used += reading.notes
    return _by_sample(reading, samples)


def _float_shapes(runner: Runner, net: Net, parts: list[Part]) -> Shapes:
    """Run one sample, and return the shapes of the parts and of the outputs that are float tensors."""
    names = [*net.outputs, *(part.name for part in parts)]
    (values,) = LayerwiseRunner(runner.engine, net, [Batch.of(runner.example)], names).fetch(names)
    return {name: y.shape for name, y in values.items() if isinstance(y, np.ndarray) and is_float(y.dtype)}


def _interpreter(runner: Runner, net: Net, parts: list[Part], shapes: Shapes, samples: Samples) -> LabelInterpreter:
    """Return an interpreter of the samples' labels. The original runs only if that asks, and at most once."""
    assert samples.labels is not None
    size = samples.labels[0].size
    names = [part.name for part in parts if size in (part.cells, prod(shapes[part.name]))]
    names += [name for name in net.outputs if name in shapes and prod(shapes[name]) == size]
    values_per_sample = sum(prod(shapes[name]) for name in names)
    room = SETTINGS.memory // (BYTES_PER_VALUE * max(values_per_sample, 1))
    examined = samples[: max(room, LEAST_EXAMINED)]

    @cache
    def reference() -> Reference:
        return Reference(runner.engine, net, names, runner.batches(examined))

    def outputs() -> tuple[Array, Iterator[Values]]:
        position = {item: index for index, item in enumerate(samples.items)}
        return np.array([position[item] for item in reference().items]), iter(reference())

    return LabelInterpreter(samples, class_names.held_by(net), outputs)


def _readings(
    interpreter: LabelInterpreter, net: Net, parts: list[Part], shapes: Shapes, logit: bool
) -> tuple[list[Reading], list[DataError]]:
    """Return every way to read the labels, and why they are no classes of the other parts of their size."""
    readings = []
    faults = []
    class_scores = set()  # the parts that hold scores of classes, so that their outputs predict no targets
    # Known scores come first, then the narrowest: those are the likeliest to be what a faulty label was meant for.
    for part in sorted(parts, key=lambda part: (part.link is None, prod(shapes[part.name]))):
        try:
            reading = interpreter.as_classes(part, shapes[part.name], logit)
        except DataError as fault:
            faults.append(fault)
            if prod(shapes[part.name]) == interpreter.size:
                class_scores.add(_own_name(net, part.name))
            continue
        if reading:
            readings.append(reading)
            class_scores.add(_own_name(net, part.name))
    for name in net.outputs:
        if name in shapes and class_scores.isdisjoint(_made_of(net, name, parts)):
            reading = interpreter.as_targets(name, shapes[name])
            if reading:
                readings.append(reading)
    return readings, faults


def _best(interpreter: LabelInterpreter, readings: list[Reading], faults: list[DataError]) -> Reading:
    """Return the reading that the original does best on. If it does well on none, a fault is the likelier cause."""
    if len(readings) == 1 and not faults:
        return readings[0]
    skills = [interpreter.skill(reading) for reading in readings]
    if faults and max(skills, default=0) <= chance.LEAST_SKILL:
        raise faults[0]
    return readings[int(np.argmax(skills))]


def _by_sample(reading: Reading, samples: Samples) -> Labels:
    """Index the labels by sample. Samples without any are left out, so they are fitted on but not scored."""
    truth = reading.truth.reshape(len(samples), -1)
    is_missing = (truth == NO_LABEL) if reading.part else np.zeros(truth.shape, bool)
    if is_missing.all():
        raise DataError("every label is a code for 'no label', such as -1; give the samples their classes")
    if is_missing.any():
        samples.skipped.append(
            f"{is_missing.sum():,} of {is_missing.size:,} labels in the score (they mean 'no label')"
        )
    labelled = np.flatnonzero(~is_missing.all(1))
    return Labels(reading.name, reading.part, {samples.items[index]: truth[index] for index in labelled}, reading.tags)


def _made_of(net: Net, output: str, parts: list[Part]) -> set[str]:
    """Return a graph output and the values that it is computed from, back to the nearest parts."""
    part_names = {_own_name(net, part.name) for part in parts}
    nodes = net.upstream([output], lambda name: name in part_names)
    return {output} | {name for node in nodes for name in node.reads}


def _output_after(net: Net, name: str, parts: list[Part]) -> str:
    """Return the graph output that a user knows a value by."""
    own_name = _own_name(net, name)
    for output in net.outputs:
        if own_name in _made_of(net, output, parts):
            return output
    return own_name


def _own_name(net: Net, name: str) -> str:
    """Return the model's own name for a value, also if `name` is the copy that `pair_up` added."""
    node = net.source(name)
    return node.inputs[0] if node and JUDGED_SUFFIX in name else name
