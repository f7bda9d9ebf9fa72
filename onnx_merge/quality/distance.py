"""How far a candidate's outputs are from the original's. `judge.py` measures this, and `gate.py` reads it."""

from dataclasses import dataclass, field

import numpy as np

from ..arrays import Array


@dataclass(frozen=True)
class Ratio:
    """A share `Σ lost / Σ total`, such as the changed answers among all answers.

    Both arrays are `[samples]`. The samples' own terms are kept because their scatter gives the standard error.
    """

    lost: Array
    total: Array

    @property
    def samples(self) -> int:
        """How many samples were measured."""
        return len(self.lost)

    @property
    def value(self) -> float:
        """The share itself. It is infinite where it would not be a number."""
        share = self.lost.sum() / (self.total.sum() or 1)
        return float(np.nan_to_num(share, nan=np.inf, posinf=np.inf))

    @property
    def standard_error(self) -> float:
        """The standard error of `value`, by the delta method."""
        residuals = self.lost - self.value * self.total
        return float(np.nan_to_num(np.linalg.norm(residuals) / (self.total.sum() or 1)))


@dataclass
class Distance:
    """The measurements of one candidate on one set of samples.

    Each is a dictionary by the name of a part of the outputs (see `Part`). Parts that do not vary are left out.

    Attributes:
        squares: The squared error, as a share of the original's squared deviation from its mean. It is 0 for equal
            values, and 1 for a candidate that always gives the mean.
        flips: For class scores, the share of the answers that changed. For a detector, the share of the confident
            cells that are lost.
        drops: For class scores, the share of the score that is lost if the original's probabilities are true.
        columns: Like `squares`, but an array `[columns]`, for the parts whose columns are judged one by one.
    """

    squares: dict[str, Ratio] = field(default_factory=dict)
    flips: dict[str, Ratio] = field(default_factory=dict)
    drops: dict[str, Ratio] = field(default_factory=dict)
    columns: dict[str, Array] = field(default_factory=dict)

    def include(self, other: Distance) -> None:
        """Add the measurements of the parts in `other`."""
        self.squares |= other.squares
        self.flips |= other.flips
        self.drops |= other.drops
        self.columns |= other.columns

    @property
    def errors(self) -> dict[str, float]:
        """Each part's error `‖y − ŷ‖ / ‖y − mean(y)‖`. At 0.06, its values moved by 6% of their spread."""
        return {name: ratio.value**0.5 for name, ratio in self.squares.items()}

    @property
    def error(self) -> float:
        """The error of the worst part. This is what `--max-error` limits."""
        return max(self.errors.values(), default=0.0)

    @property
    def agreement(self) -> float | None:
        """The share of the answers that stayed the same in the worst part, or None if no part has class scores."""
        return min((1 - ratio.value for ratio in self.flips.values()), default=None)
