"""What a run found and did.

These fields are a stored format: within one `SCHEMA_VERSION`, they are only added. `docs/report.md` describes them.
"""

import json
import math
from dataclasses import asdict, dataclass, field
from typing import Any

from ..graph.units.student import Action
from ..quality.classes import Shortfall
from ..quality.figures import Figures
from ..quality.lengths import TextLengths
from ..quality.score import Drop

SCHEMA_VERSION = 1


@dataclass
class Size:
    """The size of a model. `macs` and `latency_ms` are for one sample."""

    params: int
    macs: int
    bytes: int | None = None
    latency_ms: float | None = None


@dataclass
class GroupReport:
    """One group of units that are narrowed together, such as the channels of a Conv."""

    name: str
    kind: str  # neurons, channels or heads
    producers: list[str]  # the layers that write it
    consumers: list[str]  # the layers that read it
    residual: bool
    width: int
    dead: int  # units that can be deleted without any loss
    width_after: int
    params_share: float  # of the model; a weight counts for both its groups
    macs_share: float
    left_alone: str | None  # why it was not narrowed
    error: float | None = None  # at the layer that reads it last
    kept: list[int] | None = None  # the original indices of the units that are left
    clusters: list[list[int]] | None = None  # the units that were merged into each of those


@dataclass
class Inputs:
    """The samples of a run."""

    source: str  # real, synthetic or mixed
    real: int
    synthetic: int
    held_out: int  # those that the verdict is on
    real_held_out: int
    guesses: list[str]  # what was assumed in making synthetic ones
    sha256: str | None  # of the real ones
    found: int = 0  # in the user's data, before any were left out
    skipped: list[str] = field(default_factory=list)
    used: list[str] = field(default_factory=list)  # files found beside the model, and how labels were matched


@dataclass
class Point:
    """The predicted error at one size, which is given in shares of the original's."""

    params: float
    macs: float
    error: float


@dataclass
class Trial:
    """One model that a search built."""

    macs: float  # as a share of the original's
    latency_ms: float
    drop: float | None  # in points, on the validation samples
    error: float | None
    chosen: bool


@dataclass
class Other:
    """The second model of a comparison."""

    model: str | None
    sha256: str


@dataclass
class Record:
    """All the fields of a report. `Report` adds the views that need this class."""

    version: str
    model: str | None  # the input's file name
    model_sha256: str
    options: dict[str, Any]
    seed: int
    groups: list[GroupReport]
    remarks: list[str]
    before: Size
    smallest: Size  # the least that any target could reach
    after: Size | None = None  # None for an inspection
    inputs: Inputs | None = None
    lossless: bool | None = None
    task: str | None = None
    latency_ratio: list[float] | None = None  # after / before: the lowest, median and highest of several rounds
    estimated_drop: float | None = None  # a share of the score
    error: float | None = None  # of the worst part of the outputs
    agreement: float | None = None  # the share of the answers that stayed the same
    weakest: Shortfall | None = None  # the output column or class that loses most
    variety: float | None = None  # the share of the original's answers outside its commonest class
    objection: str | None = None  # why the default gate would refuse the result
    output_errors: dict[str, float] = field(default_factory=dict)
    moves: list[Action] = field(default_factory=list)  # what was done besides narrowing
    possible: list[str] = field(default_factory=list)  # what such moves could do here
    curve: list[Point] = field(default_factory=list)
    score: Drop | None = None
    figures: Figures | None = None
    text_lengths: TextLengths | None = None
    trials: list[Trial] = field(default_factory=list)
    rebuild: list[str] = field(default_factory=list)  # options that write the same bytes in the place of --speedup
    other: Other | None = None
    seconds: float = 0.0

    def to_dict(self) -> dict[str, Any]:
        """Return the fields as the dictionaries, lists and numbers that JSON can hold."""
        return _json_safe({"schema_version": SCHEMA_VERSION, **asdict(self)})

    def to_json(self) -> str:
        """Return the fields as JSON text."""
        return json.dumps(self.to_dict(), indent=1, allow_nan=False) + "\n"


def _json_safe(value: Any) -> Any:
    """Replace each number that JSON cannot hold by its name, such as "inf", at any depth."""
    if isinstance(value, dict):
        return {key: _json_safe(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_json_safe(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)
    return value
