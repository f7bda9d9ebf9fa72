"""Renames values, in nodes and in the graphs that they hold."""

import copy
from collections.abc import Callable, Iterable, Mapping

import onnx

from .net import defined, subgraphs


class Namer:
    """Gives each name out once, and numbers it from then on."""

    def __init__(self, taken: Iterable[str]) -> None:
        self._counts = dict.fromkeys(taken, 0)

    def __call__(self, stem: str) -> str:
        name = stem
        while name in self._counts:
            self._counts[stem] += 1
            name = f"{stem}_{self._counts[stem]}"
        self._counts[name] = 0
        return name


def renamed(node: onnx.NodeProto, names: Mapping[str, str], fresh: Callable[[str], str] = str) -> onnx.NodeProto:
    """A copy with other `names`. What its subgraphs define hides those, and is renamed by `fresh`."""
    _rename(node := copy.deepcopy(node), names, fresh)
    return node


def _rename(node: onnx.NodeProto, names: Mapping[str, str], fresh: Callable[[str], str]) -> None:
    for side in (node.input, node.output):
        side[:] = [names.get(name, name) for name in side]
    for graph in subgraphs(node):
        inner = {**names, **{name: fresh(name) for name in defined(graph)}}
        sparse = [tensor.values for tensor in graph.sparse_initializer]
        for value in (*graph.input, *graph.output, *graph.value_info, *graph.initializer, *sparse):
            value.name = inner.get(value.name, value.name)
        for child in graph.node:
            _rename(child, inner, fresh)
