"""Brings a float net into the forms that have integer kernels. Values keep their names, and nodes their keys."""

import copy
from collections.abc import Collection
from dataclasses import dataclass, replace

import numpy as np

from ...graph.core.export import commit_edits
from ...graph.core.net import Net, Node
from ...graph.rewrites.affine import fold_into_convs
from ...graph.rewrites.gemm import gemms_to_matmuls
from ...graph.rewrites.lift import upgrade_opset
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
    names: dict[int, str]  # of the nodes that have a weight, by key, as the user knows them


def weight_name(node: Node) -> str:
    """Return the name of the weight of a Conv, Gemm, MatMul or Gather."""
    return node.inputs[0 if node.op == "Gather" else 1]


def has_weight(net: Net, node: Node) -> bool:
    """Whether a node is a Conv, Gemm, MatMul or Gather whose float32 weight an integer kernel could take."""
    if node.domain or node.op not in ("Conv", "Gemm", "MatMul", "Gather") or net.constant(node.outputs[0]):
        return False
    weight = net.constant(weight_name(node))
    if weight is None or weight.dtype != np.float32 or not weight.size:
        return False
    if node.op != "Conv" and len(weight.shape) != 2:
        return False
    if node.attrs.get("transA") or node.attrs.get("axis"):
        return False
    return not node.input(2) or net.constant(node.inputs[2]) is not None


def prepare(net: Net, runner: Runner, judged: Collection[str]) -> PreparedNet:
    """Edit a copy of a net: each Conv takes in the normalisation after it, and each Gemm becomes a MatMul.

    The `judged` values stay. Every weighted node keeps its key, so what is known of a layer by its key still applies,
    and `find_layers` gives its new layout under that key. The exception is the input projection of an LSTM, GRU or
    RNN: it goes back into its op, which stays float.
    """
    engine = replace(runner.engine, rebatched=frozenset())

    def observed(net: Net) -> Observed:
        """Run the net, which also finds the constants that it computes."""
        net.derived = {}  # or they would not be observed
        return observe(engine, net, [], runner.example)[0]

    net = commit_edits(net)
    observed(net)
    if net.opset < LEAST_OPSET:
        net = upgrade_opset(net)
        _spell_out_resize_rounding(net)
        observed(net)
    names = {key: node.proto.name or weight_name(node) for key, node in net.nodes.items() if has_weight(net, node)}
    net = fold_into_convs(net, names.keys(), preserved=judged)
    net = gemms_to_matmuls(net, names.keys())
    drop_unused(net)
    return PreparedNet(net, observed(net), names)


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
