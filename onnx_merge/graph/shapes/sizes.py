"""Sizes that follow the input's, as products of named unknowns."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass


@dataclass(frozen=True)
class Size:
    """`factor` times some unknowns. It is never negative."""

    unknowns: tuple[str, ...]
    factor: int = 1


Dim = int | Size


def _parts(dims: Iterable[Dim]) -> tuple[int, Counter[str]]:
    factor, unknowns = 1, Counter[str]()
    for dim in dims:
        factor *= dim.factor if isinstance(dim, Size) else dim
        unknowns.update(dim.unknowns if isinstance(dim, Size) else ())
    return factor, unknowns


def quotient(above: Iterable[Dim], below: Iterable[Dim] = ()) -> Dim | None:
    """One product over another, if it is whole at every size."""
    (a, top), (b, bottom) = _parts(above), _parts(below)
    if a < 0 or b <= 0 or a % b or bottom - top:
        return None
    return Size(tuple(sorted((top - bottom).elements())), a // b) if a and top - bottom else a // b


def proportional(first: Iterable[Dim], second: Iterable[Dim]) -> bool:
    """Whether two products keep their ratio at every size."""
    return _parts(first)[1] == _parts(second)[1]
