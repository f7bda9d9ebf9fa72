"""Fused nodes are read as their parts and written whole again, so that nothing else needs to know them.

The parts are the weighted op, an Add of a computed operand (FusedConv's Z, Gemm's C), and the activation.
"""

import copy
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper

from ..core.builder import Builder

MARK = "/onnx_merge_part"
_FUSED = {"FusedConv": "Conv", "FusedGemm": "Gemm"}
_SPLIT = (*_FUSED, "Gemm")
_ADDEND = {"Conv": 3, "Gemm": 2}
_PARAMETERS: dict[str, tuple[str, ...]] = {  # of each activation. A node with any other stays whole, and is no layer.
    **dict.fromkeys(("Relu", "Tanh", "Sigmoid", "Softplus", "Softsign", "HardSwish", "Silu"), ()),
    **dict.fromkeys(("LeakyRelu", "Elu", "Celu", "ThresholdedRelu"), ("alpha",)),
    **dict.fromkeys(("HardSigmoid", "ScaledTanh", "ParametricSoftplus"), ("alpha", "beta")),
    "Selu": ("alpha", "gamma"),
    "Clip": ("min", "max"),
}


def split(node: onnx.NodeProto, constants: Mapping[str, int], opset: int) -> list[onnx.NodeProto]:
    """The parts of a fused node, or the node itself. `constants` holds the element type of each."""
    op = _FUSED.get(node.op_type) if node.domain == "com.microsoft" else "Gemm" if node.op_type == "Gemm" else None
    if op is None or (op == node.op_type and node.domain):
        return [node]
    attrs = {a.name: helper.get_attribute_value(a) for a in node.attribute}
    inputs, position, stem = list(node.input), _ADDEND[op], node.output[0] + MARK
    addend = inputs[position] if len(inputs) > position else ""
    computed = bool(addend) and (
        op == "Conv" or (addend not in constants and attrs.get("beta", 1) == 1 and opset >= 11)
    )
    activation = attrs.get("activation", b"").decode(errors="replace")
    if (op == node.op_type and not computed) or (activation and activation not in _PARAMETERS):
        return [node]
    core = helper.make_node(op, inputs[:position] if computed else inputs, [stem + "0"], node.name)
    core.attribute.extend(a for a in node.attribute if not a.name.startswith("activation"))
    parts = [core]
    if computed:
        parts.append(helper.make_node("Add", [stem + "0", addend], [stem + "1"]))
    if activation:
        b = Builder(opset, stem)
        dtype = helper.tensor_dtype_to_np_dtype(constants.get(inputs[1], TensorProto.FLOAT))
        _activate(b, parts[-1].output[0], activation, _parameters(activation, attrs), dtype)
        parts += b.constant_nodes() + b.nodes
    parts[-1].output[0] = node.output[0]
    return parts


def _parameters(activation: str, attrs: Mapping[str, Any]) -> dict[str, float]:
    """FusedConv lists an activation's parameters, and FusedGemm names them. Both ignore those that it does not take."""
    names = _PARAMETERS[activation]
    named = {name: attrs[f"activation_{name}"] for name in names if f"activation_{name}" in attrs}
    parameters = named | dict(zip(names, attrs.get("activation_params", [])))
    if len(parameters) < len(names):
        raise ValueError(f"the fused activation {activation} needs its {' and '.join(names)}")
    return parameters


def _activate(b: Builder, x: str, activation: str, parameters: Mapping[str, Any], dtype: np.dtype) -> str:
    """Add the activation of `x` in standard ops of the builder's opset, and return its result."""
    operands = {name: np.array(value, dtype) for name, value in parameters.items()}
    if activation in ("ScaledTanh", "ParametricSoftplus"):
        scaled = b.Mul(x, operands["beta"])
        return b.Mul(b.Tanh(scaled) if activation == "ScaledTanh" else b.Softplus(scaled), operands["alpha"])
    if activation == "HardSwish":
        return b.Mul(x, b.HardSigmoid(x, alpha=1 / 6, beta=0.5))
    if activation == "Silu":
        return b.Mul(x, b.Sigmoid(x))
    if activation == "Clip" and b.opset >= 11:
        return b.Clip(x, operands["min"], operands["max"])
    if activation == "Celu" and b.opset < 12:
        return b.Mul(b.Elu(b.Div(x, operands["alpha"])), operands["alpha"])
    if activation == "ThresholdedRelu" and b.opset < 10:
        return b.Mul(x, b.Cast(b.Greater(x, operands["alpha"]), to=helper.np_dtype_to_tensor_dtype(dtype)))
    return b.add(activation, x, **parameters)


def join(nodes: list[onnx.NodeProto], fused: Mapping[str, onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    """Undo `split`, and `restate` where no edit is in the way. `fused` holds the original nodes by their output."""
    parts: dict[str, list[onnx.NodeProto]] = {}
    for node in nodes:
        parts.setdefault(_whole(node.output[0]), []).append(node)
    strays = {_whole(n) for node in nodes for n in node.input if MARK in n and _whole(n) != _whole(node.output[0])}
    edited = {
        whole
        for whole, original in fused.items()
        if original.op_type not in _SPLIT and (whole in strays or not _reads_as(parts.get(whole, []), original))
    }
    made: set[str] = set()
    for node in nodes:
        whole = _whole(node.output[0])
        if whole not in fused or whole in edited:
            yield node
        elif node.output[0] != whole:
            continue
        elif fused[whole].op_type in _SPLIT:
            yield from _joined(parts[whole], fused[whole])
        else:  # the value that lent a CastLike its type may be gone
            yield node if node.op_type == "Cast" and fused[whole].input[1] not in made else fused[whole]
        made.update(node.output)


def _whole(name: str) -> str:
    return name.split(MARK)[0]


def _reads_as(parts: list[onnx.NodeProto], original: onnx.NodeProto) -> bool:
    """Whether the parts read the original's operands, and nothing else."""
    read = {name for part in parts for name in part.input} - {part.output[0] for part in parts}
    return read == set(original.input[:1] if original.op_type == "CastLike" else original.input)


def _joined(parts: list[onnx.NodeProto], original: onnx.NodeProto) -> list[onnx.NodeProto]:
    core = next(part for part in parts if part.op_type in _ADDEND)
    inputs, position = list(core.input), _ADDEND[core.op_type]
    for add in (part for part in parts if part.op_type == "Add"):
        if len(inputs) > position:  # a Gemm that gained a bias has no place left for the addend
            return parts
        inputs += [""] * (position - len(inputs)) + [add.input[1]]
    joined = copy.deepcopy(original)
    joined.input[:] = inputs
    joined.ClearField("attribute")
    joined.attribute.extend([*core.attribute, *(a for a in original.attribute if a.name.startswith("activation"))])
    return [joined]
