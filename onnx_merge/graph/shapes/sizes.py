"""The lengths of axes that follow the size of the model's inputs, as products of named unknowns."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass


@dataclass(frozen=True)
class SymbolicSize:
    """A length that is `factor` times some unknowns, such as 12 × batch × tokens. It is never negative."""

    unknowns: tuple[str, ...]
    factor: int = 1


Dim = int | SymbolicSize  # the length of one axis


def _product(dims: Iterable[Dim]) -> tuple[int, Counter[str]]:
    """Multiply lengths. Returns the numeric factor, and the power of each unknown."""
    factor = 1
    unknowns = Counter[str]()
    for dim in dims:
        if isinstance(dim, SymbolicSize):
            factor *= dim.factor
            unknowns.update(dim.unknowns)
        else:
            factor *= dim
    return factor, unknowns


def quotient(above: Iterable[Dim], below: Iterable[Dim] = ()) -> Dim | None:
    """Divide the product of `above` by that of `below`. Returns None unless the result is whole at every size."""
    numerator, unknowns_above = _product(above)
    denominator, unknowns_below = _product(below)
    if numerator < 0 or denominator <= 0 or numerator % denominator or not unknowns_below <= unknowns_above:
        return None
    factor = numerator // denominator
    unknowns = unknowns_above - unknowns_below
    if factor == 0 or not unknowns:
        return factor
    return SymbolicSize(tuple(sorted(unknowns.elements())), factor)


def proportional(first: Iterable[Dim], second: Iterable[Dim]) -> bool:
    """Whether the products of two lists of lengths keep their ratio at every size."""
    _, first_unknowns = _product(first)
    _, second_unknowns = _product(second)
    return first_unknowns == second_unknowns
