"""Carries gradients from a net's outputs back to its layers: forward values from onnxruntime, the rest in numpy."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
from onnx import helper

from ..arrays import Array, is_float
from ..graph.groups import Structure
from ..graph.kernels import Kernel, kernel_of
from ..graph.net import Net, Node
from ..graph.rules import is_pointwise
from .derivatives import DERIVATIVES, Derivative, pointwise, unbroadcast
from .engine import Engine, Session


class Backward:
    """Gradients of `outputs` with respect to the `roots`, which may be values or constants of `net`."""

    def __init__(self, engine: Engine, structure: Structure, net: Net, roots: Collection[str], outputs: Iterable[str]):
        self.engine, self.net, self.opset, self.roots = engine, net, net.opset, set(roots)
        seen, self._reached, self.nodes = structure.seen, set(roots), []
        for node in net.upstream(outputs):
            floats = [name for name in node.outputs if name and (name not in seen.dtype or seen.is_float(name))]
            if floats and not self._reached.isdisjoint(node.inputs):
                self._reached.update(floats)
                self.nodes.append(node)
        original = structure.net.nodes
        self._kernels = {
            n.key: kernel_of(structure.net, seen, original[n.key]) for n in self.nodes if n.key in original
        }
        touched = dict.fromkeys(name for node in self.nodes for name in (*node.inputs, *node.outputs) if name)
        self.reads = [name for name in touched if not net.constant(name)]  # what the forward pass must supply
        self.exact = all(_rule(node) for node in self.nodes)
        self._sessions: dict[object, Session] = {}
        self._values: dict[str, Any] = {}

    def run(self, values: Mapping[str, Any], seeds: Mapping[str, Array]) -> Iterator[tuple[str, Array]]:
        """Yields each root with its gradient, as soon as that is complete. `values` may override constants."""
        self._given, self._values, gradients = values, {}, dict(seeds)
        for node in reversed(self.nodes):
            found = [gradients.pop(name, None) for name in node.outputs]
            yield from ((n, g) for n, g in zip(node.outputs, found) if n in self.roots and g is not None)
            if all(g is None for g in found):
                continue
            g = next(g for g in found if g is not None)
            if node.op == "Split":
                parts = [np.zeros_like(self[name]) if g is None else g for name, g in zip(node.outputs, found)]
                g = np.concatenate(parts, node.attrs.get("axis", 0))
            for index, name in enumerate(node.inputs):
                if name in self._reached and isinstance(self[name], np.ndarray):
                    with np.errstate(all="ignore"):
                        share = self._through(node, g, index)
                    gradients[name] = gradients[name] + share if name in gradients else share
            self._values = {name: self._values[name] for name in node.inputs if name in self._values}
        yield from ((name, g) for name, g in gradients.items() if name in self.roots)

    def _through(self, node: Node, g: Array, index: int) -> Array:
        x = self[node.inputs[index]]
        try:
            if rule := _rule(node):
                return unbroadcast(rule(self, node, g, index), x.shape)
        except NotImplementedError:
            self.exact = False
        # With no rule, assume that a relative change at the input gives the same at the output.
        y = self[node.outputs[0]]
        gain = np.float32(y.std() / (x.std() + 1e-12) if isinstance(y, np.ndarray) else 1)
        return gain * (g if g.shape == x.shape else np.resize(g, x.shape))

    def __getitem__(self, name: str) -> Array:
        if name not in self._values:
            value = self._raw(name)
            convert = isinstance(value, np.ndarray) and value.dtype != np.float32 and is_float(value.dtype)
            self._values[name] = value.astype(np.float32) if convert else value
        return self._values[name]

    def _raw(self, name: str) -> Array:
        return self._given[name] if name in self._given else self.net.array(name)

    def kernel(self, node: Node) -> Kernel | None:
        if kernel := self._kernels.get(node.key):  # a depthwise Conv that was narrowed has fewer parts
            return kernel if kernel.parts == 1 else Kernel(**vars(kernel) | {"parts": node.attrs["group"]})
        return None

    def apply(self, op: str, operands: list[Array], **attributes: Any) -> Array:
        given = {f"{op}/operand{at}": np.ascontiguousarray(x, np.float32) for at, x in enumerate(operands)}
        if (key := (op, *attributes.items())) not in self._sessions:
            node = Node(-1, helper.make_node(op, list(given), ["result"], **attributes))
            self._sessions[key] = self.engine.part(self.net, [node], given, node.outputs, optimise=False)
        return self._sessions[key].run(given)["result"]

    def slope(self, node: Node, index: int) -> Array:
        name = node.inputs[index]
        operands = {read: self._raw(read) for read in node.reads}
        x = operands[name]
        size = np.abs(x)
        moved = x + (size + (0.1 * size.mean() + 1e-4)) * (3e-2 if x.dtype == np.float16 else 1e-3)
        if node.key not in self._sessions:
            self._sessions[node.key] = self.engine.part(self.net, [node], operands, node.outputs[:1], optimise=False)
        (y,) = self._sessions[node.key].run(operands | {name: np.asarray(moved, x.dtype)}).values()
        return ((y - self._raw(node.outputs[0])) / (moved - x)).astype(np.float32, copy=False)


def _rule(node: Node) -> Derivative | None:
    return (not node.domain and DERIVATIVES.get(node.op)) or (pointwise if is_pointwise(node) else None)
