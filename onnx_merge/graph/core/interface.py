"""Whether two models can stand in for each other."""

from collections.abc import Iterator, Sequence

import onnx
from onnx import helper

from .net import Net


def differences(net: Net, other: Net) -> Iterator[str]:
    """Phrases on how `other` declares its inputs and outputs otherwise. A dynamic axis matches any size."""
    sides: list[tuple[str, Sequence[onnx.ValueInfoProto], Sequence[onnx.ValueInfoProto]]] = [
        ("input", net.inputs, other.inputs),
        ("output", net.shell.graph.output, other.shell.graph.output),
    ]
    for kind, *values in sides:
        old, new = ({value.name: value.type for value in side} for side in values)
        if old.keys() != new.keys():
            yield f"its {kind}s are {', '.join(map(repr, new))}, not {', '.join(map(repr, old))}"
            continue
        for name in old:
            (kind_a, a), (kind_b, b) = _declared(old[name]), _declared(new[name])
            if kind_a != kind_b:
                yield f"its {kind} '{name}' has type {kind_b}, not {kind_a}"
            elif a and b and (len(a) != len(b) or any(x != y and "?" not in (x, y) for x, y in zip(a, b))):
                yield f"its {kind} '{name}' has shape [{', '.join(b)}], not [{', '.join(a)}]"


def _declared(value: onnx.TypeProto) -> tuple[str, list[str]]:
    if not value.HasField("tensor_type"):
        return str(value.WhichOneof("value")).removesuffix("_type"), []
    dims = [str(dim.dim_value) if dim.dim_value > 0 else "?" for dim in value.tensor_type.shape.dim]
    return helper.tensor_dtype_to_string(value.tensor_type.elem_type).removeprefix("TensorProto.").lower(), dims
