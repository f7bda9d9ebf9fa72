"""Whether two models can stand in for each other."""

from collections.abc import Iterator, Sequence

import onnx
from onnx import helper

from .net import Net

_DYNAMIC = "?"


def differences(net: Net, other: Net) -> Iterator[str]:
    """Yield a phrase for each way in which `other` declares its inputs or outputs differently from `net`."""
    yield from _differences("input", net.inputs, other.inputs)
    yield from _differences("output", net.shell.graph.output, other.shell.graph.output)


def _differences(
    role: str, values: Sequence[onnx.ValueInfoProto], other_values: Sequence[onnx.ValueInfoProto]
) -> Iterator[str]:
    expected = {value.name: value.type for value in values}
    found = {value.name: value.type for value in other_values}
    if expected.keys() != found.keys():
        yield f"its {role}s are {', '.join(map(repr, found))}, not {', '.join(map(repr, expected))}"
        return
    for name in expected:
        expected_type, expected_dims = _type_and_dims(expected[name])
        found_type, found_dims = _type_and_dims(found[name])
        if found_type != expected_type:
            yield f"its {role} '{name}' has type {found_type}, not {expected_type}"
        elif not _shapes_match(expected_dims, found_dims):
            yield f"its {role} '{name}' has shape [{', '.join(found_dims)}], not [{', '.join(expected_dims)}]"


def _shapes_match(first: list[str], second: list[str]) -> bool:
    """A shape that is not declared matches any, and a dynamic axis matches any size."""
    if not first or not second:
        return True
    return len(first) == len(second) and all(a == b or _DYNAMIC in (a, b) for a, b in zip(first, second))


def _type_and_dims(value: onnx.TypeProto) -> tuple[str, list[str]]:
    """Spell out a declared type, as in `("float", ["?", "3"])` or `("sequence", [])`."""
    if not value.HasField("tensor_type"):
        return str(value.WhichOneof("value")).removesuffix("_type"), []
    dims = [str(dim.dim_value) if dim.dim_value > 0 else _DYNAMIC for dim in value.tensor_type.shape.dim]
    element_type = helper.tensor_dtype_to_string(value.tensor_type.elem_type)
    return element_type.removeprefix("TensorProto.").lower(), dims
