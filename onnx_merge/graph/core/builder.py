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
    """Return the names of an op's attributes, and those of its inputs in lower case."""
    schema = onnx.defs.get_schema(op, opset)
    return set(schema.attributes), [value.name.lower() for value in schema.inputs]


class Builder:
    """Collects new `nodes` and `constants`, whose names start with `stem`. Each op is a method, as in `b.Relu(x)`.

    An operand is a value's name or a constant: a float (as float32), whole numbers (as int64), or an array. Asking
    for the same node or constant twice gives the same name, so that nothing is computed twice.
    """

    def __init__(self, opset: int, stem: str) -> None:
        self.opset = opset
        self.nodes: list[onnx.NodeProto] = []
        self.constants: dict[str, Array] = {}
        self._stem = stem
        self._made: dict[object, str] = {}  # a description of each node and constant -> its name

    def __getattr__(self, op: str) -> Callable[..., str]:
        if not op[0].isupper():
            raise AttributeError(op)
        return partial(self.add, op)

    def constant(self, value: Any) -> str:
        """Add a constant, and return its name."""
        array = np.asarray(value)
        if not isinstance(value, np.ndarray | np.generic):
            has_floats = array.dtype.kind == "f" and array.size > 0  # numpy takes an empty list for floats
            array = array.astype(np.float32 if has_floats else np.int64)
        description = (array.dtype, array.shape, array.tobytes())
        name = self._made.setdefault(description, f"{self._stem}/constant{len(self._made)}")
        self.constants[name] = array
        return name

    def constant_nodes(self) -> list[onnx.NodeProto]:
        """Return the constants as Constant nodes, for a graph that can take no initializers."""
        return [
            helper.make_node("Constant", [], [name], value=numpy_helper.from_array(value))
            for name, value in self.constants.items()
        ]

    def add(self, op: str, *operands: Any, domain: str = "", outputs: Sequence[str] = (), **settings: Any) -> str:
        """Add a node, and return its first output. The `outputs` need no names where there is only one.

        Each of the `settings` becomes an attribute, or an input where the builder's opset has made it one.
        """
        inputs = [x if isinstance(x, str) else self.constant(x) for x in operands]
        if not domain and onnx.defs.has(op, self.opset):
            attribute_names, input_names = _signature(op, self.opset)
            for name in (settings.keys() - attribute_names) & set(input_names):
                index = input_names.index(name)
                inputs += [""] * (index + 1 - len(inputs))
                inputs[index] = self.constant(settings.pop(name))
        description = (op, domain, *inputs, *outputs, repr(sorted(settings.items())))
        if description not in self._made:
            outputs = outputs or [f"{self._stem}/{op}{len(self._made)}"]
            self.nodes.append(helper.make_node(op, inputs, outputs, domain=domain, **settings))
            self._made[description] = outputs[0]
        return self._made[description]
