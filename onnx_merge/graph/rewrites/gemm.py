"""Writes a Gemm as a MatMul and an Add."""

from collections.abc import Iterable

import numpy as np
from onnx import helper

from ...arrays import Array
from ..core.net import Net, Node


def gemms_to_matmuls(net: Net, keys: Iterable[int]) -> Net:
    """Return a copy of a net in which each Gemm among `keys` is a MatMul, followed by an Add if it has a bias.

    The MatMul keeps the Gemm's key and name, and Gemms that shared a weight still do. `transB`, `alpha` and `beta` go
    into the constants. A Gemm stays if it transposes its data, or if its weight or bias is computed.
    """
    net = net.copy()
    matrices: dict[tuple[str, bool, float], str] = {}  # a weight with its `transB` and `alpha` -> the MatMul's weight
    for gemm in [net.nodes[key] for key in keys]:
        if not _is_plain_gemm(net, gemm):
            continue
        x, weight = gemm.inputs[:2]
        transposed = bool(gemm.attrs.get("transB"))
        alpha = gemm.attrs.get("alpha", 1.0)
        form = (weight, transposed, alpha)
        if form not in matrices:
            values = net.array(weight).T if transposed else net.array(weight)
            matrices[form] = _add_scaled(net, f"{weight}_matrix", values, alpha)

        y = gemm.outputs[0]
        product = net.fresh_name(f"{y}_product") if gemm.input(2) else y
        net.set_node(gemm.key, helper.make_node("MatMul", [x, matrices[form]], [product], gemm.proto.name))
        if gemm.input(2):
            bias = _add_scaled(net, f"{y}_bias", net.array(gemm.inputs[2]), gemm.attrs.get("beta", 1.0))
            net.append(helper.make_node("Add", [product, bias], [y]))
    return net


def _is_plain_gemm(net: Net, node: Node) -> bool:
    if node.domain or node.op != "Gemm" or node.attrs.get("transA"):
        return False
    return all(net.constant(name) for name in node.inputs[1:] if name)


def _add_scaled(net: Net, stem: str, values: Array, factor: float) -> str:
    """Store `values × factor` under a new name, and return that."""
    name = net.fresh_name(stem)
    net.stored[name] = net.store.keep(np.ascontiguousarray(values * factor, values.dtype))
    return name
