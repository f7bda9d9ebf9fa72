"""Which models can be quantised at all, and which of their nodes must stay as they are."""

from collections.abc import Sequence

import numpy as np

from ...errors import ModelError
from ...graph.core.net import Net, Node
from ...graph.layers.weighted_nodes import layer_name, weights_of
from ...graph.ops import is_quantised
from ...graph.units.groups import Structure, name_matches
from ...io.load import MAX_FILE_BYTES
from .prepare import LEAST_OPSET, needs_upgrade


def check(structure: Structure) -> None:
    """Raise a ModelError, with the remedy, where int8 cannot apply to a model."""
    net = structure.net
    seen = structure.seen
    has_doubles = np.dtype(np.float64) in seen.dtype.values()
    weights = [name for node in net.nodes.values() for name in weights_of(net, node)]
    if all(seen.dtype[name] == np.float64 for name in weights):
        if any(map(is_quantised, net.nodes.values())):
            raise ModelError("the model is already quantised; pass its float original, or leave --quantize out")
        remedy = "; this model computes in float64, so export it in float32" if weights else ", and this model has none"
        raise ModelError(f"--quantize needs a layer with constant float32 or float16 weights{remedy}")
    if has_doubles and needs_upgrade(net, seen):
        raise ModelError(
            f"--quantize needs float32 layers and opset {LEAST_OPSET} or later in a model with float64; export it again"
        )
    if sum(weight.nbytes for weight in net.stored.values()) > MAX_FILE_BYTES:
        raise ModelError("--quantize takes models of up to 2 GiB; compress without it, and quantise the result")


def check_flat(structure: Structure) -> None:
    """As `check`, for a net that shows the layers in a model's subgraphs, whose types cannot change."""
    check(structure)
    if needs_upgrade(structure.net, structure.seen):
        raise ModelError("--quantize reaches them only in float32")


def kept_nodes(structure: Structure, net: Net, keep: Sequence[str]) -> list[Node]:
    """Return the nodes of an edited `net` that a pattern in `keep` matches, or that write a group which one matches."""
    groups = [group for group in structure.groups if any(map(group.matches, keep))]
    keys = {layer.key for group in groups for layer in group.rows}
    named = [node for node in net.nodes.values() if any(name_matches(layer_name(net, node), each) for each in keep)]
    return named + [net.nodes[key] for key in sorted(keys & net.nodes.keys())]


def has_finite_constants(net: Net, node: Node) -> bool:
    """Whether a layer's weights and bias hold neither NaN nor infinity."""
    return all(np.isfinite(net.array(name)).all() for name in node.reads if net.constant(name))
