"""Decides whether a model's subgraphs are opened, by all that can be checked ahead of a run, and makes the view."""

from collections.abc import Callable
from dataclasses import replace

from ..arrays import Feed
from ..errors import ModelError
from ..graph.core.inputs import Input
from ..graph.rewrites import recurrence
from ..graph.rewrites.canonical import canonicalise
from ..graph.shapes.observed import Observed
from ..graph.units.groups import Structure
from ..progress import announce
from ..runtime.engine import Engine
from ..runtime.layerwise import LayerwiseRunner
from ..runtime.probe import observe
from ..runtime.samples import Batch
from .flat_view import FlatView, with_subgraphs_whole
from .flatten import Flat
from .fold import check_copies, fold_anew
from .routes import Routes
from .structure import FlatStructure
from .tree import ScopeTree, opens
from .view import ModelView


def make_view(
    plain: ModelView,
    *,
    editing: bool = True,
    int8_opset: int = 0,
    check: Callable[[Structure], None] | None = None,
) -> ModelView:
    """Return the view of a model that shows the most layers.

    That is the `plain` view itself, unless subgraphs hide layers. Where they do but cannot be opened, it is the plain
    view with a remark that says why.

    Args:
        plain: The view that shows the model's top-level graph as it is.
        editing: Whether the working net must fold back into a model. It need not, if it is only counted.
        int8_opset: In a run that quantises, the least opset that needs no upgrade.
        check: Raises a `ModelError` if the run cannot use a working net of this structure.
    """
    net = plain.model.net
    if not any(opens(net, node.proto) for node in net.nodes.values()):
        return plain
    if plain.model.selected:
        return with_subgraphs_whole(plain, "the model selects the rows that its later layers work on")
    if net.opset < int8_opset:
        return with_subgraphs_whole(plain, f"--quantize reaches them from opset {int8_opset}")

    announce("Following the branches")
    try:
        tree = ScopeTree(net)
        routes = Routes(tree, plain.engine, plain.inputs, plain.model_example, plain.real)
        flat = Flat(tree, [route.counts for route in routes.found])
        inputs, feed = _side_by_side(flat, routes, plain.inputs)
        seen = _canonicalise(flat, plain.engine, inputs, feed)
        structure = FlatStructure(flat, seen, [route.share for route in routes.found])
        if not structure.shows_new_layers:
            return plain
        if check:
            check(structure)
        if editing:
            _check_round_trip(flat, routes, plain.engine)
    except ModelError as error:
        return with_subgraphs_whole(plain, error)
    return FlatView(plain, routes, structure, inputs, feed)


def _side_by_side(flat: Flat, routes: Routes, model_inputs: list[Input]) -> tuple[list[Input], Feed]:
    """Return the inputs of the flat net, and a feed for them that holds the example of each route."""
    inputs = []
    feed: Feed = {}
    for number, route in enumerate(routes.found):
        inputs += [replace(spec, name=flat.input(spec.name, number)) for spec in model_inputs]
        feed |= {flat.input(name, number): x for name, x in route.example.items()}
    return inputs, feed


def _canonicalise(flat: Flat, engine: Engine, inputs: list[Input], feed: Feed) -> Observed:
    """Bring `flat.net` into canonical form, as the top-level graph already is, and return what a run of it shows."""
    seen, _ = observe(engine, flat.net, inputs, feed)
    while rewritten := canonicalise(flat.net, seen):
        flat.net = rewritten
        seen, _ = observe(engine, flat.net, inputs, feed)
    parted = recurrence.parted(flat.net)
    if parted:
        flat.net = parted
        seen, _ = observe(engine, flat.net, inputs, feed)
    return seen


def _check_round_trip(flat: Flat, routes: Routes, engine: Engine) -> None:
    """Raise a `ModelError` unless the unedited flat net folds back into a model that runs on every route."""
    check_copies(flat, flat.net)
    model = fold_anew(flat, flat.net)
    outputs = [name for name in model.outputs if name in model.producer]
    batches = [Batch.of(route.example) for route in routes.found]
    for _ in LayerwiseRunner(engine, model, batches, [], optimise=False).fetch(outputs):
        pass
