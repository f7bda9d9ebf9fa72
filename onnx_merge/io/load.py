"""Reads a model into a `Net`, and refuses what could not be written back whole."""

import os
from dataclasses import dataclass
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError
from onnx import numpy_helper
from onnx.external_data_helper import uses_external_data

from ..errors import ModelError, one_line
from ..graph.core.defaults import assemble
from ..graph.core.export import export
from ..graph.core.net import Net
from ..graph.core.parts import embedded_tensors
from ..graph.core.protos import subgraphs
from ..graph.rewrites.functions import inlined
from ..settings import SETTINGS
from .locate import locate
from .validate import CHECKER_ERRORS, check_structure
from .weights import external_file, open_weight, read_tensor

MAX_NESTING = 16  # levels of subgraphs within subgraphs
MAX_FILE_BYTES = 2**31 - 1  # protobuf's limit; larger models keep their weights in external data
MIN_OPSET = 7

ModelSource = str | os.PathLike[str] | onnx.ModelProto


@dataclass
class Loaded:
    """A model that has been read and checked, and where it came from."""

    net: Net  # with local functions inlined
    original: Net  # as it came
    source: Path | onnx.ModelProto
    weight_files: set[Path]  # its external data
    bytes: int  # its size, external data included

    @property
    def folder(self) -> Path | None:
        """The folder of the model's file; None for a model that was passed in memory."""
        return self.source.parent if isinstance(self.source, Path) else None


def load(source: ModelSource) -> Loaded:
    """Read and check a model, given as a file, a folder that holds one, or a proto. Raises `ModelError`."""
    if isinstance(source, onnx.ModelProto):
        net, weight_files = _checked_net(source, None, "the model")
        parts = export(net)
        size = parts.model.ByteSize() + parts.weight_bytes
        return Loaded(_inline_functions(net), net, source, weight_files, size)

    given_path = locate(source)
    path = given_path.absolute()
    net, weight_files = _checked_net(_parse(given_path), path, f"'{given_path}'")
    size = sum(file.stat().st_size for file in {path, *weight_files})
    return Loaded(_inline_functions(net), net, path, weight_files, size)


def _parse(path: Path) -> onnx.ModelProto:
    """Read a model's file, but not its external data."""
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise ModelError(f"'{path}' is over 2 GiB, which no ONNX file can be; larger models use external data")
        return onnx.load(path, format="protobuf", load_external_data=False)
    except OSError as error:
        raise ModelError(f"cannot read '{path}': {error.strerror}") from error
    except DecodeError as error:
        raise ModelError(f"'{path}' is not an ONNX model, is truncated, or nests subgraphs too deeply") from error


def _checked_net(model: onnx.ModelProto, path: Path | None, label: str) -> tuple[Net, set[Path]]:
    """Return a valid model's net and its external data files. `label` is what error messages call the model."""
    if not model.graph.node or not model.graph.output:
        raise ModelError(f"{label} is empty or not an ONNX model: it has no graph")
    try:
        _check_supported(model)
        net, weight_files = _to_net(model, path)
        if net.opset < MIN_OPSET:
            remedy = f"convert it to opset {MIN_OPSET} or later with onnx.version_converter"
            raise ModelError(f"the model uses opset {net.opset}; {remedy}")
        _run_checker(net)
    except (ValueError, TypeError, LookupError, *CHECKER_ERRORS) as error:
        raise ModelError(f"{label} is not a valid ONNX model: {one_line(error)}") from error
    return net, weight_files


def _check_supported(model: onnx.ModelProto) -> None:
    if model.training_info:
        raise ModelError("the model holds training_info, which narrowing would break; export it for inference")
    if _nesting_depth(model.graph) > MAX_NESTING:
        raise ModelError(f"the model nests subgraphs deeper than the limit of {MAX_NESTING}")
    if not all(any(node.output) for node in model.graph.node):
        raise ValueError("a node has no output")


def _nesting_depth(graph: onnx.GraphProto) -> int:
    return max((1 + _nesting_depth(inner) for node in graph.node for inner in subgraphs(node)), default=0)


def _to_net(model: onnx.ModelProto, path: Path | None) -> tuple[Net, set[Path]]:
    """Return a model's net and its external data files. The model itself is not changed."""
    shell = _without_nodes_and_weights(model)
    body = onnx.GraphProto(node=model.graph.node)  # a copy
    embedded = [tensor for graph in (body, *shell.functions) for tensor in embedded_tensors(graph)]
    external = [tensor for tensor in (*model.graph.initializer, *embedded) if uses_external_data(tensor)]
    files = {external_file(tensor, path) for tensor in external}

    # Only the main graph's initializers can stay on disk. Tensors in nodes and subgraphs are read into those.
    for tensor in embedded:
        if uses_external_data(tensor):
            tensor.CopyFrom(numpy_helper.from_array(read_tensor(tensor, path), tensor.name))
    fits_in_memory = sum(file.stat().st_size for file in files) <= SETTINGS.memory / 2
    weights = {tensor.name: open_weight(tensor, path, eager=fits_in_memory) for tensor in model.graph.initializer}
    return assemble(shell, body.node, weights), files


def _without_nodes_and_weights(model: onnx.ModelProto) -> onnx.ModelProto:
    """Copy everything but the main graph's nodes and weights. Of a weight, only its annotations stay."""
    graph_fields = {field.name: value for field, value in model.graph.ListFields()}
    graph_fields.pop("node", None)
    graph_fields.pop("initializer", None)
    graph = onnx.GraphProto(**graph_fields)
    for tensor in model.graph.initializer:
        if tensor.doc_string or tensor.metadata_props:
            graph.initializer.add(name=tensor.name, doc_string=tensor.doc_string, metadata_props=tensor.metadata_props)
    model_fields = {field.name: value for field, value in model.ListFields()}
    model_fields["graph"] = graph
    return onnx.ModelProto(**model_fields)


def _inline_functions(net: Net) -> Net:
    """Return the net with its local functions inlined.

    The checker may reject the result where their opsets differ from the model's. Then the net stays as it is.
    """
    parts = inlined(net) if net.shell.functions else None
    if parts is None:
        return net
    nodes = onnx.GraphProto(node=parts.model.graph.node).node  # a copy
    parts.model.graph.ClearField("node")
    try:
        inlined_net = assemble(parts.model, nodes, parts.weights)
        _run_checker(inlined_net)
    except CHECKER_ERRORS:
        return net
    return inlined_net


def _run_checker(net: Net) -> None:
    """Run the ONNX checker. Shape hints that contradict the graph are dropped, since they carry no meaning."""
    try:
        check_structure(export(net))
    except onnx.shape_inference.InferenceError:
        net.shell.graph.ClearField("value_info")
        check_structure(export(net))
