"""Brings a float net into the forms that have integer kernels. Values keep their names, and nodes their keys."""

import copy
from collections.abc import Collection
from dataclasses import dataclass, replace

from ...graph.core.export import commit_edits
from ...graph.core.net import Net, Node
from ...graph.layers.weighted_nodes import weights_of
from ...graph.rewrites.affine import fold_into_convs
from ...graph.rewrites.attention import unpack_attention
from ...graph.rewrites.gemm import gemms_to_matmuls
from ...graph.rewrites.lift import upgrade_types
from ...graph.rewrites.skip_norm import split_skip_norms
from ...graph.shapes.observed import Observed
from ...runtime.probe import observe
from ...runtime.runner import Runner

LEAST_OPSET = 13  # of a DequantizeLinear with a scale for each channel
LEAST_IR_VERSION = 7  # goes with that opset


@dataclass(frozen=True)
class PreparedNet:
    """A float net that is ready to be quantised."""

    net: Net
    seen: Observed

    @classmethod
    def of(cls, net: Net, runner: Runner) -> PreparedNet:
        """Drop what a net does not need, and observe it."""
        drop_unused(net)
        return cls(net, _observed(net, runner))


def prepare(net: Net, runner: Runner, judged: Collection[str], kept: Collection[Node] = ()) -> PreparedNet:
    """Bring a copy of a net into the forms that have integer kernels.

    Floats of 16 bits become float32, each Conv takes in the normalisation after it, and each Gemm and each projection
    of a packed Attention becomes a MatMul. The `judged` values and the `kept` nodes stay. Every weighted node keeps its
    key, so what is known of a layer by its key still applies. The exception is the input projection of an LSTM, GRU or
    RNN, which goes back into its op.
    """
    net = commit_edits(net)
    seen = _observed(net, runner)
    if needs_upgrade(net, seen):
        net = upgrade_types(net)
        _spell_out_resize_rounding(net)
        seen = _observed(net, runner)
    kept_keys = {node.key for node in kept}
    keys = [key for key, node in net.nodes.items() if weights_of(net, node) and key not in kept_keys]
    net = fold_into_convs(net, keys, preserved={*judged, *(name for node in kept for name in node.reads)})
    net = gemms_to_matmuls(net, keys)
    net = unpack_attention(net, seen, keys)
    net = split_skip_norms(net, sorted(net.nodes.keys() - kept_keys))
    return PreparedNet.of(net, runner)


def needs_upgrade(net: Net, seen: Observed) -> bool:
    """Whether a net has too old an opset for int8, or layers that compute in 16 bits."""
    weights = [name for node in net.nodes.values() for name in weights_of(net, node)]
    return net.opset < LEAST_OPSET or any(seen.dtype[name].itemsize == 2 for name in weights)


def _observed(net: Net, runner: Runner) -> Observed:
    """Run a net, which also finds the constants that it computes."""
    net.derived = {}  # or they would not be observed
    return observe(replace(runner.engine, rebatched=frozenset()), net, [], runner.example)[0]


def drop_unused(net: Net) -> None:
    """Drop all that a net's outputs do not need, sort its nodes, and let it count as loaded.

    Weights that were listed as inputs no longer are, since onnxruntime gives integer kernels only to constants.
    """
    shell = copy.deepcopy(net.shell)
    inputs = [value for value in shell.graph.input if value.name not in net.stored or value.name in net.defaults]
    shell.graph.ClearField("input")
    shell.graph.input.extend(inputs)
    shell.ir_version = max(shell.ir_version, LEAST_IR_VERSION)
    net.shell = shell

    net.keep_only(net.upstream(net.outputs))
    needed = {*net.outputs, *net.defaults}
    for node in net.nodes.values():
        needed.update(node.reads)
    net.stored = {name: value for name, value in net.stored.items() if name in needed}
    net.derived = {name: value for name, value in net.derived.items() if name in net.producer}
    net.mark_as_loaded()


def _spell_out_resize_rounding(net: Net) -> None:
    """Name the rounding of each old Resize that only enlarges in words that every runtime reads.

    Upgrading gives it an empty `nearest_mode`, which only onnxruntime knows. When enlarging, that is "floor".
    """
    for node in list(net.nodes.values()):
        if node.op != "Resize" or node.attrs.get("nearest_mode") != "":
            continue
        scales = net.constant(node.inputs[2])
        if scales and scales.read().min() >= 1:
            net.set_attribute(node.key, "nearest_mode", "floor")
