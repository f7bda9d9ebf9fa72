"""Writes new nodes in any opset: `b.ReduceSum(x, axes=[1])` makes `axes` an attribute or an input, as that needs."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from ...arrays import Array


@cache
def _signature(op: str, opset: int) -> tuple[set[str], list[str]]:
    schema = onnx.defs.get_schema(op, opset)
    return set(schema.attributes), [value.name.lower() for value in schema.inputs]


class Builder:
    """An operand is a value's name or a constant: a float (as float32), whole numbers (as int64), or an array."""

    def __init__(self, opset: int, stem: str) -> None:
        self.opset, self._stem = opset, stem
        self.nodes: list[onnx.NodeProto] = []
        self.constants: dict[str, Array] = {}
        self._made: dict[object, str] = {}  # so that nothing is computed twice

    def __getattr__(self, op: str) -> Callable[..., str]:
        if not op[0].isupper():
            raise AttributeError(op)
        return partial(self.add, op)

    def constant(self, value: Any) -> str:
        array = np.asarray(value)
        if not isinstance(value, np.ndarray | np.generic):
            array = array.astype(np.float32 if array.dtype.kind == "f" and array.size else np.int64)
        key = (array.dtype, array.shape, array.tobytes())
        name = self._made.setdefault(key, f"{self._stem}/constant{len(self._made)}")
        self.constants[name] = array
        return name

    def constant_nodes(self) -> list[onnx.NodeProto]:
        """The constants as Constant nodes, for a graph that can take no initializers."""
        tensors = {name: numpy_helper.from_array(value) for name, value in self.constants.items()}
        return [helper.make_node("Constant", [], [name], value=tensor) for name, tensor in tensors.items()]

    def add(self, op: str, *operands: Any, domain: str = "", outputs: Sequence[str] = (), **settings: Any) -> str:
        """Add a node, and return its first output. The `outputs` need no names where there is only one."""
        inputs = [x if isinstance(x, str) else self.constant(x) for x in operands]
        if not domain and onnx.defs.has(op, self.opset):
            attributes, places = _signature(op, self.opset)
            for name in (settings.keys() - attributes) & set(places):
                inputs += [""] * (places.index(name) + 1 - len(inputs))
                inputs[places.index(name)] = self.constant(settings.pop(name))
        key = (op, domain, *inputs, *outputs, repr(sorted(settings.items())))
        if key not in self._made:
            outputs = outputs or [f"{self._stem}/{op}{len(self._made)}"]
            self.nodes.append(helper.make_node(op, inputs, outputs, domain=domain, **settings))
            self._made[key] = outputs[0]
        return self._made[key]
