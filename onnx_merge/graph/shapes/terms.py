"""Spells MatMul, FusedMatMul and Einsum alike: one letter for each axis of each operand, and of the result."""

from collections.abc import Sequence
from dataclasses import dataclass
from string import ascii_letters

from ..core.net import Node

PRODUCTS = {("", "MatMul"), ("", "Einsum"), ("com.microsoft", "FusedMatMul"), ("com.microsoft", "TransposeMatMul")}


@dataclass(frozen=True)
class Terms:
    operands: list[str]
    result: str

    def roles(self, weight: int) -> tuple[str, str, str] | None:
        """The letters that a dense layer runs along, reads and writes; None if the product is no such layer."""
        if len(self.operands) != 2:
            return None
        own, data = self.operands[weight], self.operands[1 - weight]
        read = "".join(letter for letter in data if letter not in self.result)
        written = "".join(letter for letter in self.result if letter not in data)
        along = "".join(letter for letter in self.result if letter in data)
        return (along, read, written) if read and set(read) <= set(own) else None


def spell(node: Node, shapes: Sequence[Sequence[int]]) -> Terms | None:
    """From the operands' shapes. None for any other op, and for an Einsum that takes a diagonal."""
    if (node.domain, node.op) not in PRODUCTS:
        return None
    ranks = [len(shape) for shape in shapes[: len(node.inputs)]]
    return _einsum(node.attrs["equation"].replace(" ", ""), ranks) if node.op == "Einsum" else _matmul(node, ranks)


def _matmul(node: Node, ranks: list[int]) -> Terms:
    batch, operands = ascii_letters[3 : max(ranks) + 1], []
    for side, rank, matrix in zip("AB", ranks, (["a", "b"], ["b", "c"])):
        first, last = matrix[::-1] if node.attrs.get(f"trans{side}") else matrix
        own = batch[len(batch) + 2 - rank :]
        operands.append(
            "b" if rank < 2 else (first + own if node.attrs.get(f"transBatch{side}") else own + first) + last
        )
    return Terms(operands, batch + "a" * (ranks[0] > 1) + "c" * (ranks[1] > 1))


def _einsum(equation: str, ranks: list[int]) -> Terms | None:
    left, arrow, result = equation.partition("->")
    spare = "".join(letter for letter in ascii_letters if letter not in equation)
    terms = left.split(",")
    hidden = [spare[: rank - len(term.replace("...", ""))][::-1] for term, rank in zip(terms, ranks)]
    operands = [term.replace("...", letters) for term, letters in zip(terms, hidden)]
    if not arrow:
        once = "".join(sorted(letter for letter in left if letter.isalpha() and left.count(letter) == 1))
        if once not in (once.lower(), once.upper()):  # runtimes differ on which case comes first
            return None
        result = "..." + once
    if any(len(set(term)) < len(term) for term in operands):
        return None
    return Terms(operands, result.replace("...", max(hidden, key=len)))
