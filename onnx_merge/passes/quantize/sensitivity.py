"""Predicts the loss of each rounding from its first-order effect on the outputs, and picks each static value's grid."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from ...graph.core.names import renamed
from ...graph.core.net import Net
from ...progress import track
from ...recovery.loss import Fitting
from ...runtime.gradient import Backward
from ...runtime.layerwise import LayerwiseRunner
from ...runtime.samples import Batch
from .calibrate import Grids
from .clipping import RangeSearch, effect
from .prepare import PreparedNet
from .rounding import RoundedWeight, row_error
from .sites import Rounding, Scheme, Site, clamp_limits
from .weights import WeightForm


@dataclass
class Losses:
    """What each rounding would add to the loss of one sample. What has not been measured is 0."""

    weights: dict[tuple[WeightForm, ...], float] = field(default_factory=lambda: defaultdict(float))  # those of a site
    values: dict[Rounding, float] = field(default_factory=lambda: defaultdict(float))  # a value's sites share its loss
    calibrated: dict[str, float] = field(default_factory=lambda: defaultdict(float))


@dataclass(frozen=True)
class _RoundingProbe:
    """A float net with further values, from which the effect of each rounding can be read."""

    net: Net
    input_copies: dict[str, str]  # an input of MatMuls -> their own copy, since a skip around them is not rounded
    weight_errors: dict[str, tuple[Site, str]]  # a layer's output -> its site, and what rounding its weights adds to it


def measure(
    fitting: Fitting,
    prepared: PreparedNet,
    sites: Sequence[Site],
    grids: Grids,
    weights: Mapping[WeightForm, RoundedWeight],
    batches: Sequence[Batch],
) -> Losses:
    """Return the loss of each rounding, from a backward pass. Fills in `grids.static`."""
    net = prepared.net
    loss = fitting.loss
    engine = fitting.runner.engine
    probe = _build_probe(prepared, sites, weights)
    rounded = [*grids.extremes, *probe.input_copies.values()]
    fetched = [*rounded, *(error for _, error in probe.weight_errors.values())]
    backward = Backward(engine, probe.net, list(loss.terms), {*rounded, *probe.weight_errors}, values=fetched)
    judged = LayerwiseRunner(engine, net, batches, loss.value_names).fetch(loss.value_names)
    rng = fitting.rng("int8")
    samples = sum(batch.size for batch in batches)

    losses = Losses()
    searches = {name: RangeSearch(extremes, clamp_limits(net, name)) for name, extremes in grids.extremes.items()}
    for batch, outputs in zip(track("Measuring sensitivity", batches), judged):
        gradients, values = backward.run(batch.read() | loss.random_gradients(outputs, rng))
        for name in gradients.keys() & grids.extremes.keys():
            searches[name].add(values[name], gradients[name], batch.size)
        for name, copy in probe.input_copies.items():
            if copy not in gradients:
                continue
            error = row_error(values[copy], grids.row_zeros[name])
            losses.values[Scheme.PRODUCT, name] += effect(gradients[copy], error, batch.size, -1) / samples
            if name in grids.calibrated:
                error = grids.calibrated[name].error(values[copy])
                losses.calibrated[name] += effect(gradients[copy], error, batch.size, -1) / samples
        for output, (site, error_name) in probe.weight_errors.items():
            if output in gradients:
                axis = 1 if site.node.op.startswith("Conv") else -1
                losses.weights[site.weights] += (
                    effect(gradients[output], values[error_name], batch.size, axis) / samples
                )
    for name, search in searches.items():
        grids.static[name], total = search.best()
        losses.values[Scheme.STATIC, name] = total / samples
    return losses


def _build_probe(
    prepared: PreparedNet, sites: Sequence[Site], weights: Mapping[WeightForm, RoundedWeight]
) -> _RoundingProbe:
    """Add to a copy of the net each layer once more, with its weights rounded, and the difference that this makes."""
    net = prepared.net.copy()
    restored = {form: net.fresh_name(f"{form.name}_rounded") for form in weights}
    for form, name in restored.items():
        net.stored[name] = net.store.keep(weights[form].restored())

    copies: dict[str, str] = {}
    errors: dict[str, tuple[Site, str]] = {}
    for site in sites:
        if not site.weights:
            continue
        node = site.node
        twins = {name: net.fresh_name(f"{name}_twin") for name in node.outputs if name}
        twin = renamed(node.proto, twins | {form.name: restored[form] for form in site.weights})
        twin.ClearField("name")
        net.append(twin)
        for name in filter(prepared.seen.is_float, twins):
            errors[name] = site, net.add_node("Sub", [twins[name], name], name)
        if site.scheme is Scheme.PRODUCT:
            if node.inputs[0] not in copies:
                copies[node.inputs[0]] = net.add_node("Identity", node.inputs[:1], node.inputs[0])
            net.rewire(node.key, 0, copies[node.inputs[0]])
    return _RoundingProbe(net, copies, errors)
