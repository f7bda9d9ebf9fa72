"""A model that is ready to be written, with its weights still apart from its graph."""

import copy
from collections.abc import Iterator
from dataclasses import dataclass
from math import prod

import onnx
from onnx import TensorProto, numpy_helper

from ...arrays import Lazy, is_float
from .protos import subgraphs

_FLOATS = {TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.DOUBLE, TensorProto.BFLOAT16}


@dataclass
class Parts:
    """A model whose initializers are still apart, so that each can be written without holding the rest.

    The initializers that `model` itself lists hold no data, only notes such as a doc string.
    """

    model: onnx.ModelProto
    weights: dict[str, Lazy]

    @property
    def params(self) -> int:
        """The number of float elements that the model stores."""
        count = sum(weight.size for weight in self.weights.values() if is_float(weight.dtype))
        for body in (self.model.graph, *self.model.functions):
            count += sum(prod(tensor.dims) for tensor in embedded_tensors(body) if tensor.data_type in _FLOATS)
        return count

    @property
    def weight_bytes(self) -> int:
        """The size of the initializers' data."""
        return sum(weight.nbytes for weight in self.weights.values())

    def tensors(self) -> Iterator[TensorProto]:
        """Yield the initializers with their data and notes, reading one at a time."""
        notes = {tensor.name: tensor for tensor in self.model.graph.initializer}
        for name, weight in self.weights.items():
            tensor = numpy_helper.from_array(weight.read(), name)
            if name in notes:
                tensor.MergeFrom(notes[name])
            yield tensor

    def bare(self) -> onnx.ModelProto:
        """Return a copy of the model without initializers, ready for `tensors` to be added."""
        model = copy.deepcopy(self.model)
        model.graph.ClearField("initializer")
        return model

    def whole(self) -> onnx.ModelProto:
        """Return the complete model in memory."""
        model = self.bare()
        model.graph.initializer.extend(self.tensors())
        return model


def embedded_tensors(graph: onnx.GraphProto | onnx.FunctionProto) -> Iterator[TensorProto]:
    """Yield the tensors in a graph's Constant nodes and in its subgraphs."""
    for node in graph.node:
        if node.op_type == "Constant":
            yield from (attribute.t for attribute in node.attribute if attribute.HasField("t"))
        for inner in subgraphs(node):
            yield from inner.initializer
            yield from embedded_tensors(inner)
