"""Builds every onnxruntime session, for whole models and for parts of a net."""

import copy
import zlib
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
from ..graph.core.net import Net, Node, draws, nested, subgraphs

CPU = "CPUExecutionProvider"
FATAL_ONLY = 4
HANDED_OVER_BYTES = 2**16  # a larger weight goes to onnxruntime as an array, which saves three copies of it
AS_FLOAT = "/onnx_merge_float"  # ends the name under which a value crosses as float32, where numpy lacks its type
GPU_STEPS = "; for this one, run `pip uninstall -y onnxruntime onnxruntime-gpu`, then `pip install onnxruntime-gpu`"
_FOREIGN = {
    f"tensor({name.lower()})": helper.tensor_dtype_to_np_dtype(kind)
    for name, kind in onnx.TensorProto.DataType.items()
    if kind >= onnx.TensorProto.BFLOAT16
}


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
        self._fed: list[str] = [value.name for value in session.get_inputs()]
        self.inputs = [name.removesuffix(AS_FLOAT) for name in self._fed]
        self.outputs: list[str] = [value.name.removesuffix(AS_FLOAT) for value in session.get_outputs()]
        self.foreign = {value.name: _FOREIGN[value.type] for value in session.get_outputs() if value.type in _FOREIGN}

    def run(self, values: Mapping[str, Any]) -> dict[str, Any]:
        with _translated(RunError, "run the model"):
            feed = {f: values[n] if f == n else values[n].astype(np.float32) for f, n in zip(self._fed, self.inputs)}
            found = dict(zip(self.outputs, self._session.run(None, feed)))
        return found | {name: found[name].astype(dtype) for name, dtype in self.foreign.items()}

    def end_profiling(self) -> Path:
        return Path(self._session.end_profiling())


@dataclass(frozen=True)
class Engine:
    provider: str = CPU
    threads: int = 1
    rebatched: frozenset[str] = frozenset()  # outputs of the Reshape nodes whose literal batch of 1 is read as "any"
    lean: bool = False  # onnxruntime makes no second, packed copy of the weights
    pooled: bool = True  # a session keeps its working memory between runs

    @classmethod
    def named(cls, provider: str | None, threads: int) -> Engine:
        available = ort.get_available_providers()
        wanted = (provider or CPU).lower()
        for name in available:
            if wanted in (name.lower(), name.lower().removesuffix("executionprovider")):
                return cls(name, threads)
        steps = GPU_STEPS if wanted.removesuffix("executionprovider") in ("cuda", "tensorrt") else ""
        raise UsageError(
            f"the provider '{provider}' is not available; this onnxruntime has {', '.join(available)}{steps}"
        )

    def open(
        self, model: bytes | Path, optimise: bool = True, weights: Feed | None = None, profile: Path | None = None
    ) -> Session:
        """onnxruntime copies the external `weights`."""
        options = ort.SessionOptions()
        if weights:
            values = [ort.OrtValue.ortvalue_from_numpy(weight) for weight in weights.values()]
            options.add_external_initializers(list(weights), values)
        if profile:
            options.enable_profiling, options.profile_file_prefix = True, str(profile)
        options.log_severity_level = FATAL_ONLY
        options.intra_op_num_threads = self.threads
        options.enable_cpu_mem_arena = options.enable_mem_pattern = self.pooled
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # idle threads would starve BLAS
        options.add_session_config_entry("session.disable_prepacking", str(int(self.lean or not optimise)))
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
            if name in given and isinstance(given[name], np.ndarray) and given[name].dtype in _FOREIGN.values():
                graph.input.append(helper.make_tensor_value_info(name + AS_FLOAT, onnx.TensorProto.FLOAT, None))
                kind = helper.np_dtype_to_tensor_dtype(given[name].dtype)
                graph.node.append(helper.make_node("Cast", [name + AS_FLOAT], [name], to=kind))
            elif name in given:
                graph.input.append(_declared(name, given[name]))
            elif (value := net.held(name)) and value.nbytes > HANDED_OVER_BYTES and value.dtype.char in "efd":
                weights[name] = np.ascontiguousarray(value.read())
                graph.initializer.append(_external(name, weights[name]))
            elif value:
                graph.initializer.append(numpy_helper.from_array(net.array(name), name))
        graph.sparse_initializer.extend(t for t in net.shell.graph.sparse_initializer if t.values.name in read)
        for node in nodes:
            graph.node.append(_any_batch(net, node, graph) if node.outputs[0] in self.rebatched else node.proto)
        graph.output.extend(helper.make_empty_tensor_value_info(name) for name in outputs)
        self._declare_ranks(graph, net, nodes, given)
        _seed(model)
        optimise = optimise and not _misleads_optimiser(nodes)
        session = self.open(model.SerializeToString(), optimise, weights)
        if foreign := session.foreign:
            for output in (output for output in graph.output if output.name in foreign):
                graph.node.append(
                    helper.make_node("Cast", [output.name], [output.name + AS_FLOAT], to=onnx.TensorProto.FLOAT)
                )
                output.name += AS_FLOAT
            session = self.open(model.SerializeToString(), optimise, weights)
            session.foreign = foreign
        return session

    def _declare_ranks(self, graph: onnx.GraphProto, net: Net, nodes: Sequence[Node], given: Mapping[str, Any]) -> None:
        """Declare the ranks of what the nodes read, where a Scan's body leaves the shapes of its outputs open.

        onnxruntime runs such a Scan only if it can infer them, and a part lacks the model's declarations. So the
        nodes before it are run, to see.
        """
        read = dict.fromkeys(name for node in nodes if _needs_ranks(node) for name in node.reads)
        computed = {name for node in nodes for name in node.outputs}
        inner = [name for name in read if name in computed]
        if inner:
            before = net.upstream(inner, lambda name: name not in computed)
            values = self.part(net, before, given, inner, optimise=False).run(given)
            graph.value_info.extend(_declared(name, value, ranked=True) for name, value in values.items())
        for value in graph.input:
            if value.name in read:
                value.CopyFrom(_declared(value.name, given[value.name], ranked=True))


def _misleads_optimiser(nodes: Sequence[Node]) -> bool:
    """Where onnxruntime moves a Transpose past a Pad or Resize, it overlooks their `axes`."""
    has_axes = any((n.op == "Pad" and n.input(3)) or (n.op == "Resize" and "axes" in n.attrs) for n in nodes)
    return has_axes and any(node.op == "Transpose" for node in nodes)


def _needs_ranks(node: Node) -> bool:
    scans = (proto for proto in nested([node.proto]) if proto.op_type == "Scan")
    outputs = (value for scan in scans for body in subgraphs(scan) for value in body.output)
    return any(not value.type.tensor_type.HasField("shape") for value in outputs)


def _seed(model: onnx.ModelProto) -> None:
    """So that a net and its narrowed copy draw the same numbers."""
    for node in filter(draws, nested(node for body in (model.graph, *model.functions) for node in body.node)):
        if all(attribute.name != "seed" for attribute in node.attribute):
            seed = zlib.crc32(node.output[0].encode()) >> 8
            node.attribute.append(helper.make_attribute("seed", seed if node.op_type == "Dropout" else float(seed)))


def _declared(name: str, example: Any, ranked: bool = False) -> onnx.ValueInfoProto:
    """The type of `example` and, for a tensor that is `ranked`, its number of axes."""
    if isinstance(example, list):
        kind = helper.np_dtype_to_tensor_dtype(example[0].dtype) if example else onnx.TensorProto.FLOAT
        return helper.make_tensor_sequence_value_info(name, kind, None)
    shape = [None] * example.ndim if ranked else None
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(example.dtype), shape)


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
