"""Fused nodes are read as their parts and written whole again, so that nothing else needs to know them.

The parts are the weighted op, an Add of a computed operand (FusedConv's Z, Gemm's C), and the activation. The last part
has the fused node's output. The values between the parts have that name too, followed by `PART_MARK` and more.
"""

import copy
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper

from ..core.builder import Builder

PART_MARK = "/onnx_merge_part"
_FUSED = {"FusedConv": "Conv", "FusedGemm": "Gemm"}  # onnxruntime's op -> the weighted op in it
_SPLIT = (*_FUSED, "Gemm")
_ADDEND_INPUT = {"Conv": 3, "Gemm": 2}
_OPTIONAL_GEMM_BIAS = 11  # the opset from which a Gemm may go without its C
_PARAMETERS: dict[str, tuple[str, ...]] = {  # of each activation. A node with any other stays whole, and is no layer.
    **dict.fromkeys(("Relu", "Tanh", "Sigmoid", "Softplus", "Softsign", "HardSwish", "Silu"), ()),
    **dict.fromkeys(("LeakyRelu", "Elu", "Celu", "ThresholdedRelu"), ("alpha",)),
    **dict.fromkeys(("HardSigmoid", "ScaledTanh", "ParametricSoftplus"), ("alpha", "beta")),
    "Selu": ("alpha", "gamma"),
    "Clip": ("min", "max"),
}


def split(node: onnx.NodeProto, constants: Mapping[str, int], opset: int) -> list[onnx.NodeProto]:
    """Return the parts of a fused node, or the node itself. `constants` holds the element type of each constant."""
    op = _weighted_op(node)
    if op is None:
        return [node]
    attrs = {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}
    activation = attrs.get("activation", b"").decode(errors="replace")
    if activation and activation not in _PARAMETERS:
        return [node]

    inputs = list(node.input)
    position = _ADDEND_INPUT[op]
    addend = inputs[position] if len(inputs) > position else ""
    if op == "Gemm" and (addend in constants or attrs.get("beta", 1) != 1 or opset < _OPTIONAL_GEMM_BIAS):
        addend = ""  # it stays in the Gemm
    if node.op_type == "Gemm" and not addend:
        return [node]

    stem = node.output[0] + PART_MARK
    weighted = helper.make_node(op, inputs[:position] if addend else inputs, [f"{stem}0"], node.name)
    weighted.attribute.extend(attribute for attribute in node.attribute if not _is_of_activation(attribute))
    parts = [weighted]
    if addend:
        parts.append(helper.make_node("Add", [weighted.output[0], addend], [f"{stem}1"]))
    if activation:
        b = Builder(opset, stem)
        dtype = helper.tensor_dtype_to_np_dtype(constants.get(inputs[1], TensorProto.FLOAT))
        _activate(b, parts[-1].output[0], activation, _parameters(activation, attrs), dtype)
        parts += b.constant_nodes() + b.nodes
    parts[-1].output[0] = node.output[0]
    return parts


def _weighted_op(node: onnx.NodeProto) -> str | None:
    """Return the weighted op in a node that may have several parts; None for any other node."""
    if node.domain == "com.microsoft":
        return _FUSED.get(node.op_type)
    return "Gemm" if node.op_type == "Gemm" and not node.domain else None


def _is_of_activation(attribute: onnx.AttributeProto) -> bool:
    return attribute.name.startswith("activation")


def _parameters(activation: str, attrs: Mapping[str, Any]) -> dict[str, float]:
    """Return an activation's parameters by name.

    FusedConv lists them, and FusedGemm names them. Both ignore those that the activation does not take.
    """
    names = _PARAMETERS[activation]
    parameters = {name: attrs[f"activation_{name}"] for name in names if f"activation_{name}" in attrs}
    parameters |= dict(zip(names, attrs.get("activation_params", [])))
    if len(parameters) < len(names):
        raise ValueError(f"the fused activation {activation} needs its {' and '.join(names)}")
    return parameters


def _activate(b: Builder, x: str, activation: str, parameters: Mapping[str, Any], dtype: np.dtype) -> str:
    """Add the activation of `x` in standard ops of the builder's opset, and return its result."""
    operands = {name: np.array(value, dtype) for name, value in parameters.items()}
    if activation == "ScaledTanh":
        return b.Mul(b.Tanh(b.Mul(x, operands["beta"])), operands["alpha"])
    if activation == "ParametricSoftplus":
        return b.Mul(b.Softplus(b.Mul(x, operands["beta"])), operands["alpha"])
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
    """Undo `split`, and undo `canonicalise` where no edit is in the way.

    `nodes` are in topological order, and `fused` holds the original nodes by their output.
    """
    parts: dict[str, list[onnx.NodeProto]] = {}
    for node in nodes:
        parts.setdefault(original_output(node.output[0]), []).append(node)
    read_from_outside = _read_from_outside(nodes)
    restored = {}
    for output, original in fused.items():
        is_intact = output not in read_from_outside and _reads_as(parts.get(output, []), original)
        if is_intact or original.op_type in _SPLIT:
            restored[output] = original

    computed: set[str] = set()
    for node in nodes:
        output = original_output(node.output[0])
        if output not in restored:
            yield node
        elif node.output[0] != output:
            continue  # the original takes the place of its last part
        elif restored[output].op_type in _SPLIT:
            yield from _fused_again(parts[output], restored[output])
        elif node.op_type == "Cast" and restored[output].input[1] not in computed:
            yield node  # the value that lent the CastLike its type may be gone
        else:
            yield restored[output]
        computed.update(node.output)


def original_output(name: str) -> str:
    """Return the output of the node whose parts compute a value. For any other value, that is the value itself."""
    return name.split(PART_MARK)[0]


def _read_from_outside(nodes: list[onnx.NodeProto]) -> set[str]:
    """Return the outputs of the original nodes that have an inner value which some other node reads."""
    outputs = set()
    for node in nodes:
        for name in node.input:
            if PART_MARK in name and original_output(name) != original_output(node.output[0]):
                outputs.add(original_output(name))
    return outputs


def _reads_as(parts: list[onnx.NodeProto], original: onnx.NodeProto) -> bool:
    """Whether the parts read the original's operands, and nothing else."""
    read = {name for part in parts for name in part.input} - {part.output[0] for part in parts}
    operands = original.input[:1] if original.op_type == "CastLike" else original.input
    return read == set(operands)


def _fused_again(parts: list[onnx.NodeProto], original: onnx.NodeProto) -> list[onnx.NodeProto]:
    """Return the original node with the inputs and attributes that its parts have after any edits."""
    weighted = next(part for part in parts if part.op_type in _ADDEND_INPUT)
    inputs = list(weighted.input)
    position = _ADDEND_INPUT[weighted.op_type]
    for part in parts:
        if part.op_type != "Add":
            continue
        if len(inputs) > position:  # a Gemm that gained a bias has no place left for the addend
            return parts
        inputs += [""] * (position - len(inputs))
        inputs.append(part.input[1])
    node = copy.deepcopy(original)
    node.input[:] = inputs
    node.ClearField("attribute")
    node.attribute.extend(weighted.attribute)
    node.attribute.extend(attribute for attribute in original.attribute if _is_of_activation(attribute))
    return [node]
