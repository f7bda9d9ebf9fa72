"""What a run found and did. `docs/report.md` describes the JSON form, field by field."""

import json
import math
from dataclasses import asdict, dataclass, field
from typing import Any

from ..graph.units.student import Action
from ..quality.classes import Shortfall
from ..quality.figures import Figures
from ..quality.score import Drop

SCHEMA_VERSION = 1


@dataclass
class Size:
    params: int
    macs: int
    bytes: int | None = None
    latency_ms: float | None = None


@dataclass
class GroupReport:
    name: str
    kind: str
    producers: list[str]
    consumers: list[str]
    residual: bool
    width: int
    dead: int
    width_after: int
    params_share: float
    macs_share: float
    left_alone: str | None
    error: float | None = None
    kept: list[int] | None = None
    clusters: list[list[int]] | None = None


@dataclass
class Inputs:
    source: str  # real, synthetic or mixed
    real: int
    synthetic: int
    held_out: int
    real_held_out: int
    guesses: list[str]
    sha256: str | None
    found: int = 0
    skipped: list[str] = field(default_factory=list)
    used: list[str] = field(default_factory=list)


@dataclass
class Point:
    """The predicted error at one size."""

    params: float
    macs: float
    error: float


@dataclass
class Trial:
    """One model that a search built."""

    macs: float
    latency_ms: float
    drop: float | None  # in points, on the samples that the search chose by
    error: float | None
    chosen: bool


@dataclass
class Other:
    """The second model of a comparison."""

    model: str | None
    sha256: str


@dataclass
class Record:
    version: str
    model: str | None
    model_sha256: str
    options: dict[str, Any]
    seed: int
    groups: list[GroupReport]
    remarks: list[str]
    before: Size
    smallest: Size
    after: Size | None = None
    inputs: Inputs | None = None
    lossless: bool | None = None
    task: str | None = None
    latency_ratio: list[float] | None = None
    estimated_drop: float | None = None
    error: float | None = None
    agreement: float | None = None
    weakest: Shortfall | None = None
    variety: float | None = None
    objection: str | None = None
    output_errors: dict[str, float] = field(default_factory=dict)
    moves: list[Action] = field(default_factory=list)
    possible: list[str] = field(default_factory=list)
    curve: list[Point] = field(default_factory=list)
    score: Drop | None = None
    figures: Figures | None = None
    trials: list[Trial] = field(default_factory=list)
    rebuild: list[str] = field(default_factory=list)
    other: Other | None = None
    seconds: float = 0.0

    def to_dict(self) -> dict[str, Any]:
        return _plain({"schema_version": SCHEMA_VERSION, **asdict(self)})

    def to_json(self) -> str:
        return json.dumps(self.to_dict(), indent=1, allow_nan=False) + "\n"


def _plain(value: Any) -> Any:
    """JSON has no infinity, so it becomes the string "inf"."""
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value
