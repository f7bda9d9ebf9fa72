"""The default gate: it refuses a candidate that seems to lose too much of the original's score.

The gate has no labels, so it can only compare the candidate's outputs with the original's. `judge.py` makes that
comparison on held-out samples, and gives a `Distance`. The gate then asks two questions, and an `Objection` to either
refuses the candidate:

1. Does the score as a whole drop too far? See `objection`. On real inputs, `estimated_drop` estimates the drop.
   Synthetic inputs say nothing of the score, so on those the error of the outputs is limited instead.
2. Is any one output column or rare class ruined, though the average is fine? See `single_objection`.

A lossless result has no loss to estimate, and only has to pass `check_exact`.

The limits are in `settings.py`. `docs/gate.md` gives the promise that they keep, and the reasons.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ..arrays import Array
from ..errors import ModelError
from ..graph.core.net import Net
from ..settings import SETTINGS
from .classes import Shortfall
from .distance import Distance, Ratio
from .pairing import JUDGED_SUFFIX
from .parts import Part
from .reference import Reference
from .task import Task, Values, read

# How far rounding alone may move an output, as a share of its norm.
FULL_PRECISION_TOLERANCE = 1e-3
HALF_PRECISION_TOLERANCE = 2e-2


@dataclass(frozen=True)
class Objection:
    """Why a candidate is refused."""

    reason: str  # a clause for the message to the user
    excess: float  # the loss as a multiple of what is allowed, which shows how much milder a target must be


class DropEstimate(NamedTuple):
    """The share of its score that a candidate loses: 0.02 is a fall from 90 points to 88.2."""

    estimate: float
    bound: float  # the drop is at most this, with 90% confidence


@dataclass(frozen=True)
class _DropIndicator:
    """A measurement that suggests a drop of the score: `factor` times the `ratio`."""

    ratio: Ratio
    factor: float

    @property
    def estimate(self) -> float:
        """The drop on the samples that were measured."""
        return self.factor * self.ratio.value

    @property
    def bound(self) -> float:
        """The estimate plus a margin for sampling noise."""
        return self.factor * (self.ratio.value + SETTINGS.doubt * self.ratio.standard_error)

    @property
    def one_sample(self) -> float:
        """What one more ruined sample would add to the estimate."""
        return self.factor / self.ratio.samples


def objection(task: Task, real: Distance | None, synthetic: Sequence[Distance], echoed: bool) -> Objection | None:
    """Return an objection if the score as a whole seems to drop too far, and None if the candidate passes.

    `real` is the candidate's distance on the held-out real samples, if there are any. `synthetic` has its distance on
    each family of synthetic inputs, and is empty where the real samples are enough to tell. `echoed` means that the
    synthetic inputs are an autoencoder's own outputs.
    """
    if real is None:
        return _synthetic_objection(synthetic, echoed)

    drop = estimated_drop(task, real)
    limit = SETTINGS.most_unsure_drop if task.name == "detection" else SETTINGS.most_drop
    if drop.bound <= limit:
        return None

    has_enough_real_samples = not synthetic
    if has_enough_real_samples or drop.estimate > limit:
        return _drop_objection(task, drop, limit)

    # The estimate is within the limit, and the bound may be over it only because the real samples are few.
    # So the candidate passes if the bound is within a looser limit, or else if it does well on synthetic inputs.
    if drop.bound <= SETTINGS.most_unsure_drop:
        return None
    return _synthetic_objection(synthetic, echoed)


def estimated_drop(task: Task, distance: Distance) -> DropEstimate:
    """Estimate, without labels, the share of its score that a candidate loses.

    The original's probabilities stand in for the labels. If the original says 60% cat and 30% dog, and the candidate
    answers dog, that sample counts as 30 points lost, of the 60 that the original is expected to score on it. Outputs
    that are no class scores are judged by their squared error. `_drop_indicators` lists all the measurements, and the
    worst of them counts.

    The bound adds a margin for sampling noise, and one more ruined sample. Without that, a few samples on which
    nothing happened to change would give a bound of 0.
    """
    indicators = _drop_indicators(task, distance)
    if not indicators:
        return DropEstimate(0.0, 0.0)
    estimate = max(indicator.estimate for indicator in indicators)
    bound = max(indicator.bound for indicator in indicators)
    one_sample = max(indicator.one_sample for indicator in indicators)
    return DropEstimate(estimate, one_sample + bound)


def _drop_indicators(task: Task, distance: Distance) -> list[_DropIndicator]:
    """List every measurement in `distance` that suggests a drop, for all parts of the outputs."""
    # Class scores: the drop that would be seen if the original's probabilities were true.
    indicators = [_DropIndicator(ratio, 1.0) for ratio in distance.drops.values()]

    # Those probabilities may be wrong, so the drop is never taken to be under a share of the changed answers.
    drop_per_flip = SETTINGS.drop_per_flip
    if task.name == "detection":
        drop_per_flip *= 2  # a box that gets another class is lost
    indicators += [_DropIndicator(ratio, min(drop_per_flip, 1.0)) for ratio in distance.flips.values()]

    # Other values: a regressor's R² falls by the relative squared error. Embeddings and boxes suffer less from it.
    drop_per_square = 1.0 if task.name == "regression" else SETTINGS.drop_per_square
    for name, ratio in distance.squares.items():
        if name not in distance.drops:
            indicators.append(_DropIndicator(ratio, drop_per_square))
    return indicators


def _drop_objection(task: Task, drop: DropEstimate, limit: float) -> Objection:
    """Word the objection to a drop whose bound is over the `limit`."""
    what = "its confident cells" if task.name == "detection" else "its score"
    reason = (
        f"the result may have lost {min(drop.bound, 1):.1%} of {what} "
        f"(the estimate is {min(drop.estimate, 1):.1%}), "
        f"over the default limit of {limit:.0%}"
    )
    return Objection(reason, drop.bound / limit)


def _synthetic_objection(synthetic: Sequence[Distance], echoed: bool) -> Objection | None:
    """Object if the error is too large on any family of synthetic inputs. Any of them may be like the real inputs."""
    error = max(distance.error for distance in synthetic)
    limit = SETTINGS.echoed_error if echoed else SETTINGS.synthetic_error
    if error > limit:
        reason = f"the error on synthetic inputs is {error:.2f}, over the default limit of {limit:.2f}"
        return Objection(reason, error_excess(error, limit))
    return None


def error_excess(error: float, limit: float) -> float:
    """Return the loss at this `error` as a multiple of the loss at the `limit`. Loss grows as the error's square."""
    if limit:
        return (error / limit) ** 2
    return np.inf if error else 0.0


def single_objection(shortfalls: Sequence[Shortfall], limit: float, inputs: str = "") -> Objection | None:
    """Return an objection if any one output column or class loses more than the share `limit` of its own score.

    The `shortfalls` come from `column_shortfalls` and from `ClassJudge`. `inputs` is a phrase for the message that says
    where they were measured, such as " on synthetic inputs".
    """
    worst = max(shortfalls, key=lambda shortfall: shortfall.lost, default=None)
    if worst is None or worst.lost <= limit:
        return None
    output = worst.part.removesuffix(JUDGED_SUFFIX)
    reason = (
        f"{worst.what} of '{output}' fell by an estimated {min(worst.lost, 1):.1%}{inputs}, "
        f"over the limit of {limit:.0%} for any one output or class"
    )
    return Objection(reason, worst.lost / limit)


def single_excess(shortfalls: Sequence[Shortfall], limit: float) -> float:
    """Return the largest loss of any one output column or class, as a multiple of the `limit`."""
    return max((shortfall.lost for shortfall in shortfalls), default=0.0) / limit


def column_shortfalls(distance: Distance) -> list[Shortfall]:
    """Find the column that loses most of its R², in each part whose columns are judged one by one."""
    shortfalls = []
    for name, lost in distance.columns.items():
        lost = np.nan_to_num(lost, nan=np.inf, posinf=np.inf)  # a column that is not a number is ruined
        worst = int(lost.argmax())
        what = f"the R² of column {worst}" if len(lost) > 1 else "the R²"
        shortfalls.append(Shortfall(float(lost[worst]), what, name))
    return shortfalls


def check_exact(reference: Reference, task: Task, net: Net, half: bool) -> None:
    """Raise if `net`, a lossless reduction, differs from the original by more than rounding explains.

    `half` says that the model computes in 16 bits, where rounding is coarser.
    """
    tolerance = HALF_PRECISION_TOLERANCE if half else FULL_PRECISION_TOLERANCE
    old_batches = list(reference)
    new_batches = list(reference.run(net))
    for part in task.parts:
        moved = _relative_change(_flattened(part, old_batches), _flattened(part, new_batches))
        if moved > tolerance:
            raise ModelError(
                f"deleting dead units moved the outputs by {moved:.2g} of their size, which is more than rounding "
                "should, so nothing was written; --keep leaves a group alone"
            )


def _flattened(part: Part, batches: Iterable[Values]) -> Array:
    """Join a part's values from all the batches into one float64 vector."""
    return np.concatenate([read(part, values) for values in batches], axis=None).astype(float)


def _relative_change(old: Array, new: Array) -> float:
    """Return `‖old − new‖ / ‖old‖`. It is infinite if the shapes differ, and 0 if `old` is all zeros."""
    if old.shape != new.shape:
        return np.inf
    return float(np.linalg.norm(old - new) / (np.linalg.norm(old) or np.inf))
