"""Builds every onnxruntime session, for whole models and for parts of a net."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime as ort
from onnx import helper, numpy_helper

from ..arrays import Array, Feed
from ..errors import ModelError, UsageError, one_line
from ..graph.net import Net, Node

CPU = "CPUExecutionProvider"
FATAL_ONLY = 4
HANDED_OVER_BYTES = 2**16  # a larger weight goes to onnxruntime as an array, which saves three copies of it


class RunError(ModelError):
    """onnxruntime built the graph, but failed on these inputs."""


@contextmanager
def _translated(kind: type[ModelError], what: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # onnxruntime's exceptions share no narrower base
        raise kind(f"onnxruntime cannot {what}: {one_line(error)}") from error


class Session:
    def __init__(self, session: Any) -> None:
        self._session = session
        self.inputs: list[str] = [value.name for value in session.get_inputs()]
        self.outputs: list[str] = [value.name for value in session.get_outputs()]

    def run(self, values: Mapping[str, Any]) -> dict[str, Any]:
        with _translated(RunError, "run the model"):
            return dict(zip(self.outputs, self._session.run(None, {name: values[name] for name in self.inputs})))


@dataclass(frozen=True)
class Engine:
    provider: str = CPU
    threads: int | None = None
    rebatched: frozenset[int] = frozenset()  # Reshape nodes whose literal batch of 1 is read as "any"

    @classmethod
    def named(cls, provider: str | None, threads: int | None) -> "Engine":
        available = ort.get_available_providers()
        wanted = (provider or CPU).lower()
        for name in available:
            if wanted in (name.lower(), name.lower().removesuffix("executionprovider")):
                return cls(name, threads)
        raise UsageError(f"the provider '{provider}' is not available; this onnxruntime has {', '.join(available)}")

    def open(
        self, model: bytes | Path, optimise: bool = True, lean: bool = False, weights: Feed | None = None
    ) -> Session:
        """With `lean`, onnxruntime makes no second, packed copy of the weights. It copies the external `weights`."""
        options = ort.SessionOptions()
        if weights:
            values = [ort.OrtValue.ortvalue_from_numpy(weight) for weight in weights.values()]
            options.add_external_initializers(list(weights), values)
        options.log_severity_level = FATAL_ONLY
        options.intra_op_num_threads = self.threads or 0
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # idle threads would starve BLAS
        options.add_session_config_entry("session.disable_prepacking", str(int(lean)))
        if not optimise:
            options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        with _translated(ModelError, "load the model"):
            providers = list(dict.fromkeys([self.provider, CPU]))
            session = ort.InferenceSession(model, options, providers=providers, enable_fallback=0)
        if self.provider not in session.get_providers():
            raise UsageError(f"the provider '{self.provider}' failed to start; {CPU} is available")
        return Session(session)

    def part(
        self, net: Net, nodes: Sequence[Node], given: Mapping[str, Any], outputs: Sequence[str], optimise: bool = True
    ) -> Session:
        """A session for some nodes of a net. `given` holds an example of each value that will be fed, at any size."""
        model = onnx.ModelProto(
            ir_version=max(net.shell.ir_version, 4), opset_import=net.shell.opset_import, functions=net.shell.functions
        )
        graph = model.graph
        graph.name = "part"
        computed = {name for node in nodes for name in node.outputs}
        read = dict.fromkeys(name for node in nodes for name in node.reads if name not in computed)
        weights: Feed = {}
        for name in read:
            if name in given:
                graph.input.append(_declared(name, given[name]))
            elif (value := net.constant(name)) and value.nbytes > HANDED_OVER_BYTES and value.dtype.char in "efd":
                weights[name] = np.ascontiguousarray(value.read())
                graph.initializer.append(_external(name, weights[name]))
            elif value:
                graph.initializer.append(numpy_helper.from_array(net.array(name), name))
        graph.sparse_initializer.extend(t for t in net.shell.graph.sparse_initializer if t.values.name in read)
        for node in nodes:
            graph.node.append(_any_batch(net, node, graph) if node.key in self.rebatched else node.proto)
        graph.output.extend(helper.make_empty_tensor_value_info(name) for name in outputs)
        return self.open(model.SerializeToString(), optimise, not optimise, weights)


def _declared(name: str, example: Any) -> onnx.ValueInfoProto:
    if isinstance(example, list):
        kind = helper.np_dtype_to_tensor_dtype(example[0].dtype) if example else onnx.TensorProto.FLOAT
        return helper.make_tensor_sequence_value_info(name, kind, None)
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(example.dtype), None)


def _external(name: str, weight: Array) -> onnx.TensorProto:
    kind = helper.np_dtype_to_tensor_dtype(weight.dtype)
    tensor = onnx.TensorProto(name=name, dims=weight.shape, data_type=kind, data_location=onnx.TensorProto.EXTERNAL)
    tensor.external_data.add(key="location", value="memory")
    return tensor


def _any_batch(net: Net, node: Node, graph: onnx.GraphProto) -> onnx.NodeProto:
    proto = copy.deepcopy(node.proto)
    proto.input[1] = f"{node.outputs[0]}/any_batch"
    proto.ClearField("attribute")  # allowzero
    graph.initializer.append(numpy_helper.from_array(np.append(0, net.array(node.inputs[1])[1:]), proto.input[1]))
    return proto
