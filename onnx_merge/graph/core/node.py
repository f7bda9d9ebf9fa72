"""One node of a net."""

from functools import cached_property
from typing import Any

import onnx
from onnx import helper

from .protos import STANDARD_DOMAINS, captured_by


class Node:
    """An immutable view of a node's proto. An edit replaces the `Node`, and keeps its `key`.

    `captures` are the outer values that its subgraphs read. `reads` are all the values that it needs: its inputs,
    without those that are left out, and its captures.
    """

    def __init__(self, key: int, proto: onnx.NodeProto) -> None:
        self.key = key
        self.proto = proto
        self.op = proto.op_type
        self.domain = "" if proto.domain in STANDARD_DOMAINS else proto.domain
        self.inputs: tuple[str, ...] = tuple(proto.input)
        self.outputs: tuple[str, ...] = tuple(proto.output)
        self.captures = tuple(dict.fromkeys(captured_by(proto)))
        self.reads = tuple(name for name in self.inputs + self.captures if name)

    @cached_property
    def attrs(self) -> dict[str, Any]:
        """The attributes by name, as Python values. A string attribute is decoded."""
        attrs = {}
        for attribute in self.proto.attribute:
            value = helper.get_attribute_value(attribute)
            attrs[attribute.name] = value.decode(errors="replace") if isinstance(value, bytes) else value
        return attrs

    def input(self, index: int) -> str:
        """Return the name of an optional input, or "" where it is left out."""
        return self.inputs[index] if index < len(self.inputs) else ""

    def __str__(self) -> str:
        return f"{self.op} '{self.proto.name or self.outputs[0]}'"
