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
from .judge import Judge
from .parts import Part, find_parts
from .reference import Reference


@dataclass(frozen=True)
class SecondStage:
    """The layers of a model that come after a selection."""

    parts: list[Part]  # their outputs, with a row for each selected item
    pinned: list[str]  # the parts of the first stage that the selection is made from


def find_second_stage(structure: Structure, parts: list[Part]) -> SecondStage | None:
    """Return the second stage of a model whose first stage has these `parts`.

    The result is None if no layers work on selected rows, or if the graph puts those rows back in their places.
    """
    if not structure.selected:
        return None
    net = structure.net
    after_selection = selection_depths(net)
    both_stages = Structure(net, structure.seen, selections=1)
    outputs = [part for part in find_parts(both_stages) if part.name in after_selection]
    if not outputs:
        return None
    first_stage = {part.name for part in parts}
    selections = [node.outputs[0] for node in net.upstream(part.name for part in outputs) if selects(node)]
    selecting_nodes = net.upstream(selections, lambda name: name in first_stage)
    selected_from = {name for node in selecting_nodes for name in node.reads}
    return SecondStage(outputs, sorted(first_stage & selected_from))


def judge_second_stage(engine: Engine, net: Net, stage: SecondStage, batches: Sequence[Batch]) -> Judge | None:
    """Return a judge for those `batches`, of one sample each, in which the original `net` selects something.

    The result is None if it selects nothing in any of them.
    """
    names = [part.name for part in stage.parts]
    fetched = names + stage.pinned
    results = LayerwiseRunner(engine, joined(net), batches, fetched).fetch(fetched)
    store = Store()
    pinned_batches = []
    for batch, values in zip(batches, results):
        if all(values[name].size for name in names):
            pinned = {name: store.keep(values[name]) for name in stage.pinned}
            pinned_batches.append(Batch(1, partial(_pinned_feed, batch, pinned), batch.items))
    if not pinned_batches:
        return None
    reference = Reference(engine, net, names, pinned_batches, stage.pinned)
    return Judge(reference, identify(stage.parts, reference, tabular=False, given=None))


def _pinned_feed(batch: Batch, pinned: dict[str, Lazy]) -> Feed:
    """Read a batch's inputs, together with the original's values for the first stage."""
    return batch.read() | {name: value.read() for name, value in pinned.items()}
