"""Judges the layers that work on what a model has selected, such as the box head of a two-stage detector.

A candidate selects other boxes than the original, so their rows cannot be compared. Here it is handed the original's
boxes and scores, and so selects the same ones. What still differs comes from its features.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from ..arrays import Feed, Lazy, Store
from ..graph.core.net import Net
from ..graph.rewrites.recurrence import joined
from ..graph.shapes.selection import selection_depths, selects
from ..graph.units.groups import Structure
from ..runtime.engine import Engine
from ..runtime.layerwise import LayerwiseRunner
from ..runtime.samples import Batch
from .identify import identify
from .judge import Judge, Reference
from .parts import Part, find_parts


@dataclass(frozen=True)
class SecondStage:
    parts: list[Part]  # its outputs, with a row for each selected item
    pinned: list[str]  # the parts of the first stage that the selection is made from


def find_second_stage(structure: Structure, parts: list[Part]) -> SecondStage | None:
    """`parts` are those of the first stage. None if no layers were left out, or their rows are put back."""
    if not structure.selected:
        return None
    net = structure.net
    depths = selection_depths(net)
    outputs = [part for part in find_parts(Structure(net, structure.seen, selections=1)) if part.name in depths]
    names = {part.name for part in parts}
    choosers = [node for node in net.upstream(part.name for part in outputs) if selects(node)]
    choosing = net.upstream((node.outputs[0] for node in choosers), names.__contains__)
    pinned = sorted(names.intersection(name for node in choosing for name in node.reads))
    return SecondStage(outputs, pinned) if outputs else None


def judge_second_stage(engine: Engine, net: Net, stage: SecondStage, batches: Sequence[Batch]) -> Judge | None:
    """On those `batches`, of one sample each, in which the original `net` selects something. None if there are none."""
    names = [part.name for part in stage.parts]
    found = LayerwiseRunner(engine, joined(net), batches, names + stage.pinned).fetch(names + stage.pinned)
    store = Store()
    selecting = []
    for batch, values in zip(batches, found):
        if all(values[name].size for name in names):
            pinned = {name: store.keep(values[name]) for name in stage.pinned}
            selecting.append(Batch(1, partial(_feed, batch, pinned), batch.items))
    if not selecting:
        return None
    reference = Reference(engine, net, names, selecting, stage.pinned)
    return Judge(reference, identify(stage.parts, reference, False, None))


def _feed(batch: Batch, pinned: dict[str, Lazy]) -> Feed:
    return batch.read() | {name: value.read() for name, value in pinned.items()}
