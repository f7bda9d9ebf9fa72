"""Writes some nodes of a net as an ONNX model of their own.

onnxruntime runs a whole graph even when only some outputs are fetched, so running a part takes a model of that part.
"""

import copy
import zlib
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from ..arrays import Array, Feed
from ..graph.core.net import Net, Node
from ..graph.core.protos import draws, nested, subgraphs

LARGE_WEIGHT_BYTES = 2**16  # a larger weight goes to onnxruntime as an array, which saves three copies of it

# The types that numpy lacks, such as bfloat16, by onnxruntime's name for them. Values of these types enter and leave a
# session as float32, under their name with `FLOAT_SUFFIX` added.
NON_NUMPY_TYPES = {
    f"tensor({name.lower()})": helper.tensor_dtype_to_np_dtype(element_type)
    for name, element_type in onnx.TensorProto.DataType.items()
    if element_type >= onnx.TensorProto.BFLOAT16
}
FLOAT_SUFFIX = "/onnx_merge_float"


class PartialModel:
    """A model that computes `outputs` with the `nodes` of a net.

    `given` holds an example of each value that will be fed. The Reshape nodes whose outputs are named in `rebatched`
    are rewritten to accept any batch size. Large weights are not in `model`, but in `external_weights`.
    """

    def __init__(
        self,
        net: Net,
        nodes: Sequence[Node],
        given: Mapping[str, Any],
        outputs: Sequence[str],
        rebatched: Collection[str],
    ) -> None:
        shell = net.shell
        self.model = onnx.ModelProto(
            ir_version=max(shell.ir_version, 4), opset_import=shell.opset_import, functions=shell.functions
        )
        self.external_weights: Feed = {}
        self._graph = self.model.graph
        self._graph.name = "part"

        computed = {name for node in nodes for name in node.outputs}
        read = dict.fromkeys(name for node in nodes for name in node.reads if name not in computed)
        for name in read:
            if name in given:
                self._add_input(name, given[name])
            else:
                self._add_constant(net, name)
        for tensor in shell.graph.sparse_initializer:
            if tensor.values.name in read:
                self._graph.sparse_initializer.append(tensor)
        for node in nodes:
            if node.outputs[0] in rebatched:
                self._add_reshape_for_any_batch(net, node)
            else:
                self._graph.node.append(node.proto)
        self._graph.output.extend(helper.make_empty_tensor_value_info(name) for name in outputs)
        self._seed_random_ops()

    def declare_ranks(self, names: Collection[str], given: Mapping[str, Any], computed: Mapping[str, Any]) -> None:
        """Declare the number of axes of the named values, from examples of those that are given or computed."""
        for name, example in computed.items():
            self._graph.value_info.append(_value_info(name, example, with_rank=True))
        for value in self._graph.input:
            if value.name in names:
                value.CopyFrom(_value_info(value.name, given[value.name], with_rank=True))

    def cast_outputs_to_float(self, names: Collection[str]) -> None:
        """Make the named outputs leave the model as float32."""
        for output in self._graph.output:
            if output.name in names:
                float_name = output.name + FLOAT_SUFFIX
                self._graph.node.append(
                    helper.make_node("Cast", [output.name], [float_name], to=onnx.TensorProto.FLOAT)
                )
                output.name = float_name

    def _add_input(self, name: str, example: Any) -> None:
        if isinstance(example, np.ndarray) and example.dtype in NON_NUMPY_TYPES.values():
            float_name = name + FLOAT_SUFFIX
            element_type = helper.np_dtype_to_tensor_dtype(example.dtype)
            self._graph.input.append(helper.make_tensor_value_info(float_name, onnx.TensorProto.FLOAT, None))
            self._graph.node.append(helper.make_node("Cast", [float_name], [name], to=element_type))
        else:
            self._graph.input.append(_value_info(name, example))

    def _add_constant(self, net: Net, name: str) -> None:
        value = net.held(name)
        if value is None:  # a sparse initializer
            return
        if value.nbytes > LARGE_WEIGHT_BYTES and value.dtype in (np.float16, np.float32, np.float64):
            weight = np.ascontiguousarray(value.read())
            self.external_weights[name] = weight
            self._graph.initializer.append(_external_tensor(name, weight))
        else:
            self._graph.initializer.append(numpy_helper.from_array(net.array(name), name))

    def _add_reshape_for_any_batch(self, net: Net, node: Node) -> None:
        """Add a Reshape with 0 as the first entry of its target shape, which copies the batch size from its input."""
        shape_name = f"{node.outputs[0]}/any_batch"
        shape = np.append(0, net.array(node.inputs[1])[1:])
        proto = copy.deepcopy(node.proto)
        proto.input[1] = shape_name
        proto.ClearField("attribute")  # `allowzero` would make the 0 a literal size
        self._graph.initializer.append(numpy_helper.from_array(shape, shape_name))
        self._graph.node.append(proto)

    def _seed_random_ops(self) -> None:
        """Seed each random op by its output's name, so that a net and its narrowed copy draw the same numbers."""
        nodes = (node for body in (self._graph, *self.model.functions) for node in body.node)
        for node in nested(nodes):
            if draws(node) and all(attribute.name != "seed" for attribute in node.attribute):
                seed = zlib.crc32(node.output[0].encode()) >> 8  # 24 bits, which a float32 holds exactly
                value = seed if node.op_type == "Dropout" else float(seed)
                node.attribute.append(helper.make_attribute("seed", value))


def values_that_need_ranks(nodes: Sequence[Node]) -> list[str]:
    """Return what is read by each node that holds a Scan whose body leaves the shapes of its outputs open.

    onnxruntime runs such a Scan only if it can infer those shapes, and a part lacks the whole model's declarations.
    """
    names = (name for node in nodes if _has_scan_with_open_shapes(node) for name in node.reads)
    return list(dict.fromkeys(names))


def _has_scan_with_open_shapes(node: Node) -> bool:
    scans = (proto for proto in nested([node.proto]) if proto.op_type == "Scan")
    bodies = (body for scan in scans for body in subgraphs(scan))
    return any(not value.type.tensor_type.HasField("shape") for body in bodies for value in body.output)


def _value_info(name: str, example: Any, with_rank: bool = False) -> onnx.ValueInfoProto:
    """Declare a value of the type of `example`, which is an array or a list of arrays. No size is fixed."""
    if isinstance(example, list):
        element_type = helper.np_dtype_to_tensor_dtype(example[0].dtype) if example else onnx.TensorProto.FLOAT
        return helper.make_tensor_sequence_value_info(name, element_type, None)
    shape = [None] * example.ndim if with_rank else None
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(example.dtype), shape)


def _external_tensor(name: str, weight: Array) -> onnx.TensorProto:
    """Return an initializer without data, which stands for a weight that onnxruntime is handed as an array."""
    tensor = onnx.TensorProto(
        name=name,
        dims=weight.shape,
        data_type=helper.np_dtype_to_tensor_dtype(weight.dtype),
        data_location=onnx.TensorProto.EXTERNAL,
    )
    tensor.external_data.add(key="location", value="memory")
    return tensor
