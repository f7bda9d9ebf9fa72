"""Renames values, in nodes and in the graphs that they hold."""

import copy
from collections.abc import Callable, Iterable, Mapping

import onnx

from .protos import defined, subgraphs


class Namer:
    """Gives out unique names. A stem that is taken gets a number: `x`, `x_1`, `x_2`."""

    def __init__(self, taken: Iterable[str]) -> None:
        self._counts = dict.fromkeys(taken, 0)  # name -> the last number that was tried for it

    def __call__(self, stem: str) -> str:
        name = stem
        while name in self._counts:
            self._counts[stem] += 1
            name = f"{stem}_{self._counts[stem]}"
        self._counts[name] = 0
        return name


def renamed(node: onnx.NodeProto, names: Mapping[str, str], fresh: Callable[[str], str] = str) -> onnx.NodeProto:
    """Return a copy of a node in which values are renamed as `names` says, inside its subgraphs too.

    A value that a subgraph defines hides an outer one of its name. It is renamed by `fresh`, which by default keeps it.
    """
    node = copy.deepcopy(node)
    _rename(node, names, fresh)
    return node


def _rename(node: onnx.NodeProto, names: Mapping[str, str], fresh: Callable[[str], str]) -> None:
    node.input[:] = [names.get(name, name) for name in node.input]
    node.output[:] = [names.get(name, name) for name in node.output]
    for graph in subgraphs(node):
        inner_names = dict(names)
        for name in defined(graph):
            inner_names[name] = fresh(name)
        sparse = [tensor.values for tensor in graph.sparse_initializer]
        for value in (*graph.input, *graph.output, *graph.value_info, *graph.initializer, *sparse):
            value.name = inner_names.get(value.name, value.name)
        for inner in graph.node:
            _rename(inner, inner_names, fresh)
