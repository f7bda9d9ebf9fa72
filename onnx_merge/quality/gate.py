"""Refuses a model that is too far from the original. `docs/gate.md` gives the promise and the reasons."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ..errors import ModelError
from ..graph.core.net import Net
from ..settings import SETTINGS
from .classes import Shortfall
from .judge import Distance, Ratio, Reference
from .pairing import MARK
from .task import Task, read


@dataclass(frozen=True)
class Objection:
    reason: str
    excess: float  # the loss, as a multiple of what is allowed


def check_exact(reference: Reference, task: Task, net: Net, half: bool) -> None:
    """The lossless reduction may differ from the original by rounding alone, which is larger in `half` precision."""
    pairs = list(zip(reference, reference.run(net)))
    for part in task.parts:
        old, new = (np.concatenate([read(part, pair[side]) for pair in pairs], None).astype(float) for side in (0, 1))
        moved = np.linalg.norm(old - new) / (np.linalg.norm(old) or np.inf) if old.shape == new.shape else np.inf
        if moved > (2e-2 if half else 1e-3):
            raise ModelError(
                f"deleting dead units moved the outputs by {moved:.2g} of their size, which is more than rounding "
                "should, so nothing was written; --keep leaves a group alone"
            )


def error_excess(error: float, limit: float) -> float:
    """The loss goes as the square of the error."""
    return (error / limit) ** 2 if limit else np.inf if error else 0.0


def estimated_drop(task: Task, distance: Distance) -> tuple[float, float]:
    """The share of its score that the model lost, and an upper confidence bound for that.

    For scores it is the drop were the original's probabilities true. For other values it follows the squared error,
    as R² does; embeddings and boxes bear more of it. The bound allows for one more ruined sample.
    """
    found: list[tuple[Ratio, float]] = [(ratio, 1.0) for ratio in distance.drops.values()]
    per_flip = SETTINGS.drop_per_flip * (2 if task.name == "detection" else 1)  # a box of another class is lost
    found += [(ratio, min(per_flip, 1.0)) for ratio in distance.flips.values()]
    per_square = 1.0 if task.name == "regression" else SETTINGS.drop_per_square
    found += [(ratio, per_square) for name, ratio in distance.squares.items() if name not in distance.drops]
    estimate = max((share * ratio.value for ratio, share in found), default=0.0)
    unseen = max((share / len(ratio.lost) for ratio, share in found), default=0.0)
    return estimate, unseen + max((share * (r.value + SETTINGS.doubt * r.error) for r, share in found), default=0.0)


def column_shortfalls(distance: Distance) -> list[Shortfall]:
    """For each part whose columns are judged apart, the one that loses most of its R²."""
    found = []
    for name, lost in distance.columns.items():
        at = int(np.nan_to_num(lost, nan=np.inf).argmax())
        what = f"the R² of column {at}" if len(lost) > 1 else "the R²"
        found.append(Shortfall(float(np.nan_to_num(lost[at], nan=np.inf, posinf=np.inf)), what, name))
    return found


def single_excess(shortfalls: Sequence[Shortfall], limit: float) -> float:
    return max((shortfall.lost for shortfall in shortfalls), default=0.0) / limit


def single_objection(shortfalls: Sequence[Shortfall], limit: float, inputs: str = "") -> Objection | None:
    """Against the output or class that loses most, if that is over the `limit`. `inputs` says where it was seen."""
    worst = max(shortfalls, key=lambda shortfall: shortfall.lost, default=None)
    if worst is None or worst.lost <= limit:
        return None
    reason = (
        f"{worst.what} of '{worst.part.removesuffix(MARK)}' fell by an estimated {min(worst.lost, 1):.1%}{inputs}, "
        f"over the limit of {limit:.0%} for any one output or class"
    )
    return Objection(reason, worst.lost / limit)


def objection(task: Task, real: Distance | None, synthetic: Sequence[Distance], echoed: bool) -> Objection | None:
    """Against the loss of the whole score.

    `synthetic` is empty where the real samples are enough to tell. Where they are few, both kinds have a say.
    `echoed` means that the synthetic inputs are an autoencoder's own outputs.
    """
    if real:
        estimate, bound = estimated_drop(task, real)
        limit = SETTINGS.most_unsure_drop if task.name == "detection" else SETTINGS.most_drop
        if bound <= limit or (synthetic and estimate <= limit and bound <= SETTINGS.most_unsure_drop):
            return None
        if not synthetic or estimate > limit:
            lost = "its confident cells" if task.name == "detection" else "its score"
            reason = f"it may have lost {min(bound, 1):.1%} of {lost} (the estimate is {min(estimate, 1):.1%})"
            return Objection(f"{reason}, over the default limit of {limit:.0%}", bound / limit)
    error = max(distance.error for distance in synthetic)
    limit = SETTINGS.echoed_error if echoed else SETTINGS.synthetic_error
    if error > limit:
        reason = f"the error on synthetic inputs is {error:.2f}, over the default limit of {limit:.2f}"
        return Objection(reason, error_excess(error, limit))
    return None
