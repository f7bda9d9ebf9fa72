"""Spells MatMul, FusedMatMul and Einsum alike, in Einsum's notation.

A *term* has one letter for each axis of a value. A MatMul of two matrices, for example, has the operands "ab" and "bc"
and the result "ac". A letter that the result lacks is summed over.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from string import ascii_letters
from typing import NamedTuple

from ..core.net import Node

PRODUCTS = {("", "MatMul"), ("", "Einsum"), ("com.microsoft", "FusedMatMul"), ("com.microsoft", "TransposeMatMul")}


class AxisRoles(NamedTuple):
    """The letters of a product that is a dense layer, by what the layer does with their axes."""

    along: str  # passed on from the data to the result, like the batch
    read: str  # summed over: the layer's input features
    written: str  # added by the weight: the layer's units


@dataclass(frozen=True)
class Terms:
    """The terms of a product's operands and of its result."""

    operands: list[str]
    result: str

    def roles(self, weight: int) -> AxisRoles | None:
        """Read the product as a dense layer whose weight is the operand at index `weight`; None if it is not one."""
        if len(self.operands) != 2:
            return None
        data = self.operands[1 - weight]
        read = "".join(letter for letter in data if letter not in self.result)
        if not read or not set(read) <= set(self.operands[weight]):
            return None
        along = "".join(letter for letter in self.result if letter in data)
        written = "".join(letter for letter in self.result if letter not in data)
        return AxisRoles(along, read, written)


def spell(node: Node, shapes: Sequence[Sequence[int]]) -> Terms | None:
    """Return the terms of one of the `PRODUCTS`, given the shapes of its operands.

    Returns None for any other op, and for an Einsum that takes a diagonal or leaves the order of its axes open.
    """
    if (node.domain, node.op) not in PRODUCTS:
        return None
    ranks = [len(shape) for shape in shapes[: len(node.inputs)]]
    if node.op == "Einsum":
        return _spell_einsum(node.attrs["equation"].replace(" ", ""), ranks)
    return _spell_matmul(node, ranks)


def _spell_matmul(node: Node, ranks: list[int]) -> Terms:
    """The matrices are "ab" and "bc", and batch axes take the letters from "d" on."""
    batch = ascii_letters[3 : max(ranks) + 1]
    operands = []
    for side, rank, matrix in zip("AB", ranks, ("ab", "bc")):
        if node.attrs.get(f"trans{side}"):
            matrix = matrix[::-1]
        own_batch = batch[len(batch) + 2 - rank :]
        if rank < 2:
            operands.append("b")
        elif node.attrs.get(f"transBatch{side}"):
            operands.append(matrix[0] + own_batch + matrix[1])
        else:
            operands.append(own_batch + matrix)
    rows = "a" if ranks[0] > 1 else ""
    columns = "c" if ranks[1] > 1 else ""
    return Terms(operands, batch + rows + columns)


def _spell_einsum(equation: str, ranks: list[int]) -> Terms | None:
    """Write out an equation's ellipses, and its result if that is implicit."""
    left, arrow, result = equation.partition("->")
    spare = "".join(letter for letter in ascii_letters if letter not in equation)
    operands = []
    ellipses = []
    for term, rank in zip(left.split(","), ranks):
        count = rank - len(term.replace("...", ""))
        letters = spare[:count][::-1]  # reversed, so that ellipses of unlike lengths agree on their last axes
        ellipses.append(letters)
        operands.append(term.replace("...", letters))
    if not arrow:
        unpaired = "".join(sorted(letter for letter in left if letter.isalpha() and left.count(letter) == 1))
        if unpaired not in (unpaired.lower(), unpaired.upper()):  # runtimes differ on which case comes first
            return None
        result = "..." + unpaired
    takes_diagonal = any(len(set(term)) < len(term) for term in operands)
    if takes_diagonal:
        return None
    return Terms(operands, result.replace("...", max(ellipses, key=len)))
