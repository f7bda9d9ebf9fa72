"""Restates a float net in the forms that have integer kernels. Its values keep their names."""

import copy
from collections.abc import Collection, Iterable
from dataclasses import replace

import numpy as np
import onnx
from onnx import helper

from ...arrays import Array, Lazy
from ...graph.core.export import export
from ...graph.core.net import Net, Node
from ...graph.layers.layer import is_inference_norm
from ...graph.rewrites.lift import lift
from ...graph.shapes.observed import Observed
from ...runtime.probe import observe
from ...runtime.runner import Runner

LEAST_OPSET = 13  # of a DequantizeLinear with a scale for each channel


def weight_name(node: Node) -> str:
    """Of a Conv, Gemm, MatMul or Gather."""
    return node.inputs[0 if node.op == "Gather" else 1]


def has_weight(net: Net, node: Node) -> bool:
    """Whether a node is a Conv, Gemm, MatMul or Gather whose float32 weight an integer kernel could take."""
    if node.domain or node.op not in ("Conv", "Gemm", "MatMul", "Gather") or net.constant(node.outputs[0]):
        return False
    weight = net.constant(weight_name(node))
    if (
        weight is None
        or weight.dtype != np.float32
        or not weight.size
        or (node.op != "Conv" and len(weight.shape) != 2)
    ):
        return False
    plain = not node.attrs.get("transA") and not node.attrs.get("axis")
    return plain and (not node.input(2) or net.constant(node.inputs[2]) is not None)


def prepare(net: Net, runner: Runner, judged: Collection[str]) -> tuple[Net, Observed, dict[str, str]]:
    """Each Conv takes in the normalisation after it, and each Gemm becomes a MatMul. The `judged` values stay.

    Also returns the shapes, and the name of each layer by its node's output.
    """
    engine, net = replace(runner.engine, rebatched=frozenset()), net.copy()
    net.fused, defaults = {}, net.defaults
    parts = export(net)
    nodes, shell = list(parts.model.graph.node), parts.bare()
    shell.graph.ClearField("node")
    net = Net(shell, nodes, parts.weights)
    net.defaults = defaults
    observe(engine, net, [], runner.example)  # for the constants that the net computes
    if net.opset < LEAST_OPSET:
        net = _lifted(net)
        observe(engine, net, [], runner.example)
    users, fixed, constants = net.users(), {*judged, *net.outputs}, dict[str, Lazy]()

    def constant(stem: str, value: Array) -> str:
        constants[name := net.fresh_name(stem)] = net.store.keep(np.ascontiguousarray(value, np.float32))
        return name

    protos = {key: [node.proto] for key, node in net.nodes.items()}
    turned: dict[tuple[str, int, float], str] = {}  # so that a shared weight stays shared
    layers = [node for node in net.nodes.values() if has_weight(net, node)]
    for node in (node for node in layers if node.op in ("Conv", "Gemm")):
        (x, name), y, weight = node.inputs[:2], node.outputs[0], net.array(node.inputs[1])
        bias = net.array(node.inputs[2]) * node.attrs.get("beta", 1.0) if node.input(2) else np.zeros(())
        if node.op == "Gemm":
            if (form := (name, node.attrs.get("transB", 0), node.attrs.get("alpha", 1.0))) not in turned:
                turned[form] = constant(f"{name}_matrix", (weight.T if form[1] else weight) * form[2])
            product = net.fresh_name(f"{y}_product") if node.input(2) else y
            protos[node.key] = [helper.make_node("MatMul", [x, turned[form]], [product], node.proto.name)]
            if product != y:
                protos[node.key].append(helper.make_node("Add", [product, constant(f"{y}_bias", bias)], [y]))
            continue
        scale: Array = np.ones(len(weight))
        while y not in fixed and len(after := users.get(y, [])) == 1:
            if (affine := _affine(net, after[0], y, weight)) is None:
                break
            scale, bias, y = scale * affine[0], bias * affine[0] + affine[1], after[0].outputs[0]
            del protos[after[0].key]
        if y != node.outputs[0]:
            inputs = [x, constant(f"{name}_folded", (weight.T * scale).T), constant(f"{y}_bias", bias + 0 * scale)]
            protos[node.key] = [helper.make_node("Conv", inputs, [y], node.proto.name, **node.attrs)]
    names = {protos[n.key][0].output[0]: n.proto.name or weight_name(n) for n in layers}
    net = rebuilt(net, (proto for found in protos.values() for proto in found), constants)
    net.derived = {}  # or they would not be observed
    seen, _ = observe(engine, net, [], runner.example)
    return net, seen, names


def rebuilt(net: Net, protos: Iterable[onnx.NodeProto], constants: dict[str, Lazy]) -> Net:
    """`net` with other nodes and further constants, and without what its outputs no longer need."""
    whole = Net(net.shell, list(protos), net.stored | constants)
    nodes, shell = whole.upstream(net.outputs), copy.deepcopy(net.shell)
    needed = {*net.outputs, *net.defaults, *(name for node in nodes for name in node.reads)}
    inputs = [value for value in shell.graph.input if value.name not in net.stored or value.name in net.defaults]
    shell.graph.ClearField("input")
    shell.graph.input.extend(inputs)
    shell.ir_version = max(shell.ir_version, 7)
    result = Net(shell, [node.proto for node in nodes], {n: x for n, x in whole.stored.items() if n in needed})
    result.derived = {name: value for name, value in net.derived.items() if name in result.producer}
    result.defaults = net.defaults
    return result


def _lifted(net: Net) -> Net:
    lifted = lift(net, net.outputs)
    lifted.stored, lifted.defaults = net.stored | lifted.stored, net.defaults
    for node in [n for n in lifted.nodes.values() if n.op == "Resize" and n.attrs.get("nearest_mode") == ""]:
        if lifted.constant(node.inputs[2]) and lifted.array(node.inputs[2]).min() >= 1:
            lifted.set_attribute(node.key, "nearest_mode", "floor")  # the same, in words that every runtime reads
    return lifted


def _affine(net: Net, node: Node, value: str, weight: Array) -> tuple[Array | float, Array | float] | None:
    """The scale and shift that a node gives each channel of a Conv's output, if that is all it does."""
    others = [name for name in node.inputs if name != value]
    if node.domain or not others or not all(map(net.constant, others)):
        return None
    if node.op == "BatchNormalization" and is_inference_norm(node):
        gamma, beta, mean, variance = (net.array(name).astype(float) for name in others)
        scale = gamma / np.sqrt(variance + node.attrs.get("epsilon", 1e-5))
        return scale, beta - mean * scale
    if node.op not in ("Add", "Mul") or (operand := net.array(others[0])).ndim > weight.ndim:
        return None
    shape = (1,) * (weight.ndim - operand.ndim) + operand.shape
    if operand.size != shape[1] or operand.size not in (1, len(weight)):
        return None
    return (1.0, operand.ravel()) if node.op == "Add" else (operand.ravel(), 0.0)
