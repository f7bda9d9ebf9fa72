"""Gives the names of classes their numbers, by what the model answers for the samples that carry them."""

import re
from collections.abc import Mapping, Sequence

import numpy as np
from scipy.optimize import linear_sum_assignment
from scipy.stats import binom

from ..arrays import Array
from ..errors import DataError
from ..graph.core.net import Net

DOUBT = 0.05  # the most that a toss of coins may have of favouring one numbering so over the next best
FEW = 5  # samples of a name, none of which the model agrees with, may be slips of the pen
RIVAL = 0.5  # times the answers of a name's own class: a nameless class that gets more may share the name
MISNUMBERED = 0.05  # of the labels: what another numbering must put right for the given one to be refused


def held_by(net: Net) -> list[str]:
    """The classes that a model converted from scikit-learn holds, in the order of its scores."""
    for node in net.nodes.values():
        if node.op == "ZipMap":
            found = node.attrs.get("classlabels_strings") or node.attrs["classlabels_int64s"]
        elif node.op == "ArrayFeatureExtractor" and net.constant(node.inputs[0]):
            found = net.array(node.inputs[0]).tolist()
        else:
            continue
        return [x.decode(errors="replace") if isinstance(x, bytes) else str(x) for x in found]
    return []


def by_answers(names: Sequence[str], counts: Array, listed: Sequence[str], places: Mapping[str, str]) -> Array:
    """The class of each name, from `counts` `[names, classes]` of the model's answers.

    `listed` may have more names, such as those of empty folders. Where a sorted order of all the classes fits the
    answers, it holds however few the samples. Any other numbering must be plain from the answers.
    """
    _check_count(names, counts, places)
    usual = _sorted_numbers(names, counts, listed)
    numbers = _best(counts, usual)
    moved = np.flatnonzero((numbers != usual) & counts.any(1))
    for at in moved[np.argsort(counts.sum(1)[moved], kind="stable")]:  # the rarest is the likeliest stray
        is_slip = counts[at, numbers[at]] == 0 and counts[at].sum() < FEW
        is_split = np.delete(counts[at], numbers).max(initial=0) > RIVAL * counts[at, numbers[at]]
        if is_slip or is_split or not _is_surely_better(counts, numbers, _best_without(counts, at, numbers[at])):
            raise DataError(
                f"the model's answers do not show which of its classes the label {_quoted(names[at], places)} is; "
                "check its spelling and the order of the labels, or give each sample its class's number, "
                f"from 0 to {counts.shape[1] - 1}"
            )
    return numbers


def misnumbered(counts: Array) -> tuple[int, int] | None:
    """A class number that the model plainly knows by another, and that one; `counts` is `[classes, classes]`."""
    given = np.arange(len(counts))
    numbers = _best(counts, given)
    gains = counts[given, numbers] - counts[given, given]
    if gains.sum() > MISNUMBERED * counts.sum() and _is_surely_better(counts, numbers, given, DOUBT / len(counts) ** 2):
        return int(gains.argmax()), int(numbers[gains.argmax()])
    return None


def _quoted(name: str, places: Mapping[str, str]) -> str:
    """A label, with where it first stands if `places` knows."""
    return f"{name[:40]!r} ({places[name]})" if name in places else repr(name[:40])


def _check_count(names: Sequence[str], counts: Array, places: Mapping[str, str]) -> None:
    classes = counts.shape[1]
    if len(names) > classes:
        rarest = names[int(counts.sum(1).argmin())]
        raise DataError(
            f"the labels name {len(names):,} classes, and the model has {classes:,}; the rarest is "
            f"{_quoted(rarest, places)}. Correct it, or give each sample its class's number, from 0 to {classes - 1}"
        )


def _sorted_numbers(names: Sequence[str], counts: Array, listed: Sequence[str]) -> Array:
    """By the usual order of sorting that fits the answers best; or -1s, where some of the classes have no name."""
    everything = next((found for found in (listed, names) if len(found) == counts.shape[1]), None)
    if everything is None:
        return np.full(len(names), -1)
    orders = []
    for key in (str, str.casefold, _with_numbers_by_size):
        place = {name: at for at, name in enumerate(sorted(everything, key=key))}
        orders.append(np.array([place[name] for name in names]))
    return max(orders, key=lambda numbers: counts[np.arange(len(names)), numbers].sum())


def _with_numbers_by_size(name: str) -> str:
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), name.casefold())


def _best(counts: Array, usual: Array) -> Array:
    """The numbering that the most answers agree with. A name leaves its `usual` class only for more than noise."""
    merits = counts.astype(float)
    rows = np.flatnonzero(usual >= 0)
    merits[rows, usual[rows]] += 1 + np.sqrt(counts[rows].sum(1))
    return linear_sum_assignment(merits, maximize=True)[1]


def _best_without(counts: Array, name: int, number: int) -> Array:
    merits = counts.astype(float)
    merits[name, number] = -np.inf
    return linear_sum_assignment(merits, maximize=True)[1]


def _is_surely_better(counts: Array, numbers: Array, other: Array, doubt: float = DOUBT) -> bool:
    """By a sign test on the answers that agree with only one of two numberings."""
    differing = np.flatnonzero(numbers != other)
    wins = counts[differing, numbers[differing]].sum()
    losses = counts[differing, other[differing]].sum()
    return bool(binom.sf(wins - 1, wins + losses, 0.5) < doubt)
