"""Questions about ONNX's own node and graph protos, above all about their subgraphs."""

from collections.abc import Iterable, Iterator

import onnx

STANDARD_DOMAINS = ("", "ai.onnx")  # two spellings of one domain
RANDOM_OPS = {"RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike", "Bernoulli", "Multinomial"}


def standard_opset(model: onnx.ModelProto) -> int:
    """Return the version of the standard ops that a model imports, or 0 if it imports none."""
    for entry in model.opset_import:
        if entry.domain in STANDARD_DOMAINS:
            return entry.version
    return 0


def subgraphs(node: onnx.NodeProto) -> Iterator[onnx.GraphProto]:
    """Yield the graphs in a node's attributes, such as the branches of an If."""
    for attribute in node.attribute:
        if attribute.HasField("g"):
            yield attribute.g
        yield from attribute.graphs


def nested(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    """Yield each node, followed by all the nodes in its subgraphs, at any depth."""
    for node in nodes:
        yield node
        for graph in subgraphs(node):
            yield from nested(graph.node)


def draws(node: onnx.NodeProto) -> bool:
    """Whether an op may draw random numbers. A Dropout may if it is given its `training_mode` input."""
    return node.op_type in RANDOM_OPS or (node.op_type == "Dropout" and any(node.input[2:]))


def defined(graph: onnx.GraphProto) -> list[str]:
    """Return the names of a graph's inputs, initializers and node outputs, without those of its subgraphs."""
    names = [value.name for value in graph.input]
    names += [tensor.name for tensor in graph.initializer]
    names += [tensor.values.name for tensor in graph.sparse_initializer]
    for node in graph.node:
        names += [name for name in node.output if name]
    return list(dict.fromkeys(names))


def captured(graph: onnx.GraphProto) -> list[str]:
    """Return the names of the values that a graph reads from the scopes around it."""
    local = {"", *defined(graph)}
    read: list[str] = []
    for node in graph.node:
        read += node.input
        read += captured_by(node)
    read += [value.name for value in graph.output]
    return [name for name in dict.fromkeys(read) if name not in local]


def captured_by(node: onnx.NodeProto) -> Iterator[str]:
    """Yield the names that a node's subgraphs read from outside the node."""
    for graph in subgraphs(node):
        yield from captured(graph)


def names_within(node: onnx.NodeProto) -> Iterator[str]:
    """Yield the names of a node's outputs, and of the values that its subgraphs define, at any depth."""
    yield from node.output
    for graph in subgraphs(node):
        yield from (value.name for value in graph.input)
        yield from (tensor.name for tensor in graph.initializer)
        for inner in graph.node:
            yield from names_within(inner)
