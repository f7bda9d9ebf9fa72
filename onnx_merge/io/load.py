"""Reads a model into a `Net`, and refuses what could not be written back whole."""

import copy
import os
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import external_data_helper, helper, numpy_helper

from ..arrays import Array, Lazy
from ..errors import ModelError, one_line
from ..graph.core.defaults import assemble
from ..graph.core.export import embedded_tensors, export
from ..graph.core.net import Net, subgraphs
from ..graph.rewrites.functions import inlined
from ..settings import SETTINGS
from .locate import locate
from .validate import check_structure

MAX_NESTING = 16
MAX_FILE_BYTES = 2**31 - 1  # protobuf's limit; larger models keep their weights in external data

ModelSource = str | os.PathLike[str] | onnx.ModelProto


@dataclass
class Loaded:
    net: Net  # with local functions inlined
    original: Net  # as it came
    source: Path | onnx.ModelProto
    weight_files: set[Path]
    bytes: int

    @property
    def folder(self) -> Path | None:
        return self.source.parent if isinstance(self.source, Path) else None


def load(source: ModelSource) -> Loaded:
    source = source if isinstance(source, onnx.ModelProto) else locate(source)
    path = None if isinstance(source, onnx.ModelProto) else source.absolute()
    label = f"'{source}'" if path else "the model"
    model = source if isinstance(source, onnx.ModelProto) else _parse(source)
    if not model.graph.node or not model.graph.output:
        raise ModelError(f"{label} is empty or not an ONNX model: it has no graph")
    try:
        net, files = _to_net(model, path)
        _check(net)
    except (
        ValueError,
        TypeError,
        LookupError,
        onnx.checker.ValidationError,
        onnx.shape_inference.InferenceError,
    ) as error:
        raise ModelError(f"{label} is not a valid ONNX model: {one_line(error)}") from error
    if path:
        return Loaded(_without_calls(net), net, path, files, sum(file.stat().st_size for file in {path, *files}))
    parts = export(net)
    return Loaded(_without_calls(net), net, model, files, parts.model.ByteSize() + parts.weight_bytes)


def _parse(path: Path) -> onnx.ModelProto:
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise ModelError(f"'{path}' is over 2 GiB, which no ONNX file can be; larger models use external data")
        return onnx.load(path, format="protobuf", load_external_data=False)
    except OSError as error:
        raise ModelError(f"cannot read '{path}': {error.strerror}") from error
    except DecodeError as error:
        raise ModelError(f"'{path}' is not an ONNX model, is truncated, or nests subgraphs too deeply") from error


def _to_net(model: onnx.ModelProto, path: Path | None) -> tuple[Net, set[Path]]:
    if model.training_info:
        raise ModelError("the model holds training_info, which narrowing would break; export it for inference")
    if _nesting(model.graph) > MAX_NESTING:
        raise ModelError(f"the model nests subgraphs deeper than the limit of {MAX_NESTING}")
    if not all(any(node.output) for node in model.graph.node):
        raise ValueError("a node has no output")
    shell = _without_graph_body(model)
    body = onnx.GraphProto(node=model.graph.node)
    inner = [tensor for graph in (body, *shell.functions) for tensor in embedded_tensors(graph)]
    outside = [t for t in (*model.graph.initializer, *inner) if external_data_helper.uses_external_data(t)]
    files = {_weight_file(tensor, path) for tensor in outside}
    for tensor in filter(external_data_helper.uses_external_data, inner):
        tensor.CopyFrom(numpy_helper.from_array(_read(tensor, path), tensor.name))
    eager = sum(file.stat().st_size for file in files) <= SETTINGS.memory / 2
    stored = {tensor.name: _weight(tensor, path, eager) for tensor in model.graph.initializer}
    if (net := assemble(shell, body.node, stored)).opset < 7:
        raise ModelError(
            f"the model uses opset {net.opset}; convert it to opset 7 or later with onnx.version_converter"
        )
    return net, files


def _without_calls(net: Net) -> Net:
    """With its local functions inlined, unless the checker rejects that, as it may where their opsets differ."""
    if net.shell.functions and (parts := inlined(net)):
        with suppress(onnx.checker.ValidationError, onnx.shape_inference.InferenceError):
            nodes = onnx.GraphProto(node=parts.model.graph.node).node
            parts.model.graph.ClearField("node")
            _check(flat := assemble(parts.model, nodes, parts.weights))
            return flat
    return net


def _without_graph_body(model: onnx.ModelProto) -> onnx.ModelProto:
    """Everything but the nodes and the weights. Of a weight, only its annotations stay."""
    graph = onnx.GraphProto(**{f.name: v for f, v in model.graph.ListFields() if f.name not in ("node", "initializer")})
    for tensor in model.graph.initializer:
        if tensor.doc_string or tensor.metadata_props:
            graph.initializer.add(name=tensor.name, doc_string=tensor.doc_string, metadata_props=tensor.metadata_props)
    return onnx.ModelProto(graph=graph, **{f.name: v for f, v in model.ListFields() if f.name != "graph"})


def _nesting(graph: onnx.GraphProto) -> int:
    return max((1 + _nesting(inner) for node in graph.node for inner in subgraphs(node)), default=0)


def _weight_file(tensor: onnx.TensorProto, path: Path | None) -> Path:
    """In the model's folder. A model that is a link, as in a Hugging Face cache, may link to a file beside its own."""
    location = external_data_helper.ExternalDataInfo(tensor).location
    if path is None:
        raise ModelError(f"'{tensor.name}' is in the external file '{location}'; pass the model's path instead")
    file, inside = (path.parent / location).resolve(), not os.path.isabs(location) and ".." not in Path(location).parts
    if not (file.is_relative_to(path.parent.resolve()) or (inside and file.parent == path.resolve().parent)):
        raise ModelError(f"the external data '{location}' of '{tensor.name}' lies outside the model's folder")
    if not file.is_file():
        raise ModelError(f"the external data file '{location}' of '{tensor.name}' is missing")
    return file


def _weight(tensor: onnx.TensorProto, path: Path | None, eager: bool) -> Lazy:
    if eager or not external_data_helper.uses_external_data(tensor) or np.prod(tensor.dims) < 2**16:
        return Lazy.of(_read(tensor, path))
    dtype = helper.tensor_dtype_to_np_dtype(tensor.data_type)
    return Lazy(tuple(tensor.dims), dtype, partial(_read, copy.deepcopy(tensor), path))


def _read(tensor: onnx.TensorProto, path: Path | None) -> Array:
    try:
        if external_data_helper.uses_external_data(tensor):  # reading fills the proto in, so read a copy
            file, tensor = _weight_file(tensor, path), copy.deepcopy(tensor)
            for entry in tensor.external_data:
                entry.value = file.name if entry.key == "location" else entry.value
            return numpy_helper.to_array(tensor, str(file.parent))
        return numpy_helper.to_array(tensor)
    except (OSError, ValueError, TypeError, onnx.checker.ValidationError) as error:
        raise ModelError(f"cannot read the tensor '{tensor.name}': {one_line(error)}") from error


def _check(net: Net) -> None:
    """Shape hints that contradict the graph are dropped: they carry no meaning, and fail the checker."""
    try:
        check_structure(export(net))
    except onnx.shape_inference.InferenceError:
        net.shell.graph.ClearField("value_info")
        check_structure(export(net))
