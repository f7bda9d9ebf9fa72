"""Gives the names of classes their numbers, by what the model answers for the samples that carry them.

Throughout, `counts` is a confusion matrix `[names, classes]`: how often the samples of each name got each answer.
A *numbering* is an array `[names]` with the class of each name.
"""

import re
from collections.abc import Mapping, Sequence

import numpy as np
from scipy.optimize import linear_sum_assignment
from scipy.stats import binom

from ..arrays import Array
from ..errors import DataError
from ..graph.core.net import Net

SIGNIFICANCE = 0.05  # the highest chance that coin tosses may have of favouring one numbering so over the next best
TYPO_SAMPLES = 5  # a name with fewer samples, none of which the model agrees with, may be a typing error
RIVAL_SHARE = 0.5  # a nameless class that gets more than this times the answers of a name's class may share the name
MISNUMBERED_SHARE = 0.05  # of the labels: what another numbering must put right for the given one to be refused
MOST_QUOTED = 40  # characters of a label in a message
NO_CLASS = -1


def held_by(net: Net) -> list[str]:
    """Return the class names that a model converted from scikit-learn holds, in the order of its scores."""
    for node in net.nodes.values():
        if node.op == "ZipMap":
            names = node.attrs.get("classlabels_strings") or node.attrs["classlabels_int64s"]
        elif node.op == "ArrayFeatureExtractor" and net.constant(node.inputs[0]):
            names = net.array(node.inputs[0]).tolist()
        else:
            continue
        return [name.decode(errors="replace") if isinstance(name, bytes) else str(name) for name in names]
    return []


def by_answers(names: Sequence[str], counts: Array, listed: Sequence[str], places: Mapping[str, str]) -> Array:
    """Return the class of each of the `names`, or raise if the model's answers leave one in doubt.

    Where a sorted order of all the classes fits the answers, it holds however few the samples. Any other numbering must
    be plain from the answers. `listed` may have more names, such as those of empty folders. `places` says where each
    name first stands in the user's files.
    """
    _check_count(names, counts, places)
    usual = _sorted_numbering(names, counts, listed)
    numbers = _best_numbering(counts, usual)
    unusual = np.flatnonzero((numbers != usual) & counts.any(1))
    rarest_first = unusual[np.argsort(counts.sum(1)[unusual], kind="stable")]  # the rarest is likeliest to be a typo
    for row in rarest_first:
        if not _is_certain(counts, numbers, row):
            raise DataError(
                f"the model's answers do not show which of its classes the label {quoted(names[row], places)} is; "
                "check its spelling and the order of the labels, or give each sample its class's number, "
                f"from 0 to {counts.shape[1] - 1}"
            )
    return numbers


def misnumbered(counts: Array) -> tuple[int, int] | None:
    """Return a class number in the labels that the model plainly knows by another, and that other one, if any.

    `counts` is `[classes, classes]`.
    """
    given = np.arange(len(counts))
    numbers = _best_numbering(counts, given)
    gains = counts[given, numbers] - counts[given, given]
    significance = SIGNIFICANCE / len(counts) ** 2  # any two classes might be swapped by luck
    if gains.sum() > MISNUMBERED_SHARE * counts.sum() and _is_surely_better(counts, numbers, given, significance):
        worst = gains.argmax()
        return int(worst), int(numbers[worst])
    return None


def quoted(name: str, places: Mapping[str, str] | None = None) -> str:
    """Quote a label for a message, and add where it first stands if `places` has that."""
    text = repr(name[:MOST_QUOTED])
    return f"{text} ({places[name]})" if places and name in places else text


def _check_count(names: Sequence[str], counts: Array, places: Mapping[str, str]) -> None:
    """Raise if there are more names than the model has classes."""
    classes = counts.shape[1]
    if len(names) > classes:
        rarest = names[int(counts.sum(1).argmin())]
        raise DataError(
            f"the labels name {len(names):,} classes, and the model has {classes:,}; the rarest is "
            f"{quoted(rarest, places)}. Correct it, or give each sample its class's number, from 0 to {classes - 1}"
        )


def _is_certain(counts: Array, numbers: Array, row: int) -> bool:
    """Tell whether the answers plainly show that the name in this `row` has the class that `numbers` gives it."""
    agreeing = counts[row, numbers[row]]
    may_be_typo = agreeing == 0 and counts[row].sum() < TYPO_SAMPLES
    best_nameless = np.delete(counts[row], numbers).max(initial=0)
    if may_be_typo or best_nameless > RIVAL_SHARE * agreeing:
        return False
    return _is_surely_better(counts, numbers, _best_numbering_without(counts, row, numbers[row]))


def _sorted_numbering(names: Sequence[str], counts: Array, listed: Sequence[str]) -> Array:
    """Number the names by whichever usual order of sorting fits the answers best.

    That takes a name for every class. If some have none, every name gets NO_CLASS.
    """
    classes = counts.shape[1]
    all_names = listed if len(listed) == classes else names
    if len(all_names) != classes:
        return np.full(len(names), NO_CLASS)
    numberings = []
    for key in (str, str.casefold, _natural_order):
        position = {name: index for index, name in enumerate(sorted(all_names, key=key))}
        numberings.append(np.array([position[name] for name in names]))
    return max(numberings, key=lambda numbers: counts[np.arange(len(names)), numbers].sum())


def _natural_order(name: str) -> str:
    """Return a key that sorts "c2" before "c10"."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), name.casefold())


def _best_numbering(counts: Array, usual: Array) -> Array:
    """Return the numbering that most answers agree with. A name leaves its `usual` class only for more than noise."""
    scores = counts.astype(float)
    rows = np.flatnonzero(usual != NO_CLASS)
    scores[rows, usual[rows]] += 1 + np.sqrt(counts[rows].sum(1))
    return linear_sum_assignment(scores, maximize=True)[1]


def _best_numbering_without(counts: Array, row: int, number: int) -> Array:
    """Return the best numbering in which the name in this `row` does not have the class `number`."""
    scores = counts.astype(float)
    scores[row, number] = -np.inf
    return linear_sum_assignment(scores, maximize=True)[1]


def _is_surely_better(counts: Array, numbers: Array, other: Array, significance: float = SIGNIFICANCE) -> bool:
    """Compare two numberings by a sign test on the answers that agree with only one of them."""
    differing = np.flatnonzero(numbers != other)
    wins = counts[differing, numbers[differing]].sum()
    losses = counts[differing, other[differing]].sum()
    return bool(binom.sf(wins - 1, wins + losses, 0.5) < significance)
