"""The options of a run, checked once at the entry. The command and the library share them."""

import math
import operator
import os
from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from dataclasses import dataclass, field, fields
from numbers import Integral, Real
from pathlib import Path
from typing import Any

from .errors import UsageError
from .settings import EFFORTS

CLUSTERINGS = ("weight", "activation")
TASKS = ("classification", "regression", "embedding", "detection", "segmentation", "language")
MOVES = ("narrow", "factor", "tokens", "blocks")
MAX_SAMPLES = 1_000_000


@dataclass(frozen=True)
class Method:
    """A way to narrow groups, as `--method` names it: the default, or one from the neuron merging paper."""

    name: str
    recovers: bool = False  # whether it ranks by the loss, and then refits and distils; only then may other moves join
    merges: bool = False  # whether it clusters units, and replaces each cluster by one unit
    regresses: bool = False  # whether that unit is fitted to the cluster's activations, and not averaged from weights
    norm: int | None = None  # the order of the weight norm that a baseline ranks by; the random baseline has none


AUTO = Method("auto", recovers=True)
_PAPER_METHODS = [
    Method("m-av", merges=True),
    Method("m-logit", merges=True, regresses=True),
    Method("l1", norm=1),
    Method("l2", norm=2),
    Method("random"),
]
METHODS = {method.name: method for method in [AUTO, *_PAPER_METHODS]}


@dataclass(frozen=True)
class DataOptions:
    """The options that say where the samples are, and how to read them."""

    data: Any = None
    labels: Any = None
    tokenizer: str | os.PathLike[str] | None = None
    text: Sequence[str] = ()
    samples: int | None = None
    image_mean: Sequence[float] | None = None
    image_std: Sequence[float] | None = None


@dataclass
class Options:
    retention: float | None = None
    params: float | None = None
    macs: float | None = None
    max_error: float | None = None
    max_drop: float | None = None
    speedup: float | None = None
    plan: Sequence[int] | None = None
    quantize: bool = False
    data: Any = None
    labels: Any = None
    score: Callable[..., float] | None = None
    tokenizer: str | os.PathLike[str] | None = None
    text: Sequence[str] = ()
    samples: int | None = None
    seed: int = 0
    input_shape: Mapping[str, Sequence[int]] = field(default_factory=dict)
    input_range: Mapping[str, tuple[float, float]] = field(default_factory=dict)
    image_mean: Sequence[float] | None = None
    image_std: Sequence[float] | None = None
    method: str = "auto"
    cluster: str = "weight"
    sparsity: float = 0.0
    keep: Sequence[str] = ()
    layer: Mapping[str, float] = field(default_factory=dict)
    round_to: int | None = None
    task: str | None = None
    effort: str = "normal"
    moves: Sequence[str] = MOVES
    provider: str | None = None
    threads: int | None = None
    gamma: tuple[float, float, float] = (1.0, 1.0, 1.0)
    epsilon: float = 1e-5
    ridge: float | None = None

    @classmethod
    def of(cls, keywords: Mapping[str, Any]) -> Options:
        """Checked options from keywords, of which any may be None for its default."""
        if unknown := keywords.keys() - {f.name for f in fields(cls)}:
            raise UsageError(
                f"unknown option '{min(unknown)}'; the options are {', '.join(f.name for f in fields(cls))}"
            )
        options = cls(**{name: value for name, value in keywords.items() if value is not None})
        options._normalise()
        options._check()
        return options

    @property
    def narrowing(self) -> Method:
        """The method that `method` names."""
        return METHODS[self.method]

    @property
    def reading(self) -> DataOptions:
        return DataOptions(**{option.name: getattr(self, option.name) for option in fields(DataOptions)})

    @property
    def budgets(self) -> dict[str, float]:
        return {name: share for name, share in (("params", self.params), ("macs", self.macs)) if share is not None}

    @property
    def planned(self) -> bool:
        """Whether the target leaves it to the planner what to cut where."""
        return bool(self.budgets or self.speedup or self.plan or not (self.retention or self.layer))

    @property
    def searches(self) -> bool:
        """Whether `max_error` or `max_drop` is the target, and no mere gate."""
        other = self.retention or self.budgets or self.layer or self.sparsity or self.speedup or self.plan
        return bool(self.max_drop or (self.max_error is not None and math.isfinite(self.max_error))) and not other

    @property
    def shrinks(self) -> bool:
        """Whether a target was given that asks for less than the whole."""
        shares = (self.retention or 1, *self.budgets.values(), *self.layer.values())
        return bool(self.speedup or self.plan) or min(shares) < 1

    @property
    def measures_loss(self) -> bool:
        """Whether a run may change the outputs, or scores them."""
        edits = self.shrinks or self.searches or self.sparsity or self.quantize
        return bool(edits or self.max_drop or self.labels is not None)

    def recorded(self) -> dict[str, Any]:
        """The options as plain JSON values; an object that is no path shows as its type."""
        record = {f.name: getattr(self, f.name) for f in fields(self)}
        for name in ("data", "labels", "score", "tokenizer"):
            if (value := record[name]) is not None:
                record[name] = str(value) if _is_path(value) else type(value).__name__
        return record

    def _normalise(self) -> None:
        self.keep, self.text = (
            list(x) if isinstance(x, Iterable) and not isinstance(x, str) else [x] for x in (self.keep, self.text)
        )
        self.moves = self.moves.split(",") if isinstance(self.moves, str) else self.moves
        self.moves = list(self.moves) if isinstance(self.moves, Iterable) else self.moves
        self.input_shape = _keyed(
            self.input_shape, ":", "--input-shape", "NAME:1,3,224,224", lambda v: _numbers(v, _whole)
        )
        self.input_range = _keyed(self.input_range, ":", "--input-range", "[NAME:]LO,HI", _pair)
        self.layer = _keyed(self.layer, "=", "--layer", "GLOB=R", float)
        for name in ("image_mean", "image_std", "gamma", "plan"):
            try:
                if (value := getattr(self, name)) is not None:
                    setattr(self, name, _numbers(value, _whole if name == "plan" else float))
            except TypeError, ValueError, OverflowError:
                raise UsageError(f"{_flag(name)} takes numbers, separated by commas") from None

    def _check(self) -> None:
        share = "more than 0 and at most 1"
        rules: list[tuple[str, type, Callable[[Any], bool], str]] = [
            ("retention", Real, lambda v: 0 < v <= 1, share),
            ("params", Real, lambda v: 0 < v <= 1, share),
            ("macs", Real, lambda v: 0 < v <= 1, share),
            ("max_error", Real, lambda v: v >= 0, "0 or more, or inf"),
            ("max_drop", Real, lambda v: 0 < v < math.inf, "more than 0"),
            ("speedup", Real, lambda v: 1 < v < math.inf, "more than 1"),
            ("score", object, callable, "a function of one argument"),
            ("tokenizer", object, _is_path, "the path of a tokenizer.json"),
            ("text", list, lambda v: len(v) < 3 and all(isinstance(x, str) for x in v), "one column's name, or two"),
            ("sparsity", Real, lambda v: 0 <= v < 1, "at least 0 and under 1"),
            ("samples", Integral, lambda v: 1 <= v <= MAX_SAMPLES, f"a whole number from 1 to {MAX_SAMPLES}"),
            ("seed", Integral, lambda v: 0 <= v < 2**32, f"a whole number from 0 to {2**32 - 1}"),
            ("round_to", Integral, lambda v: 1 <= v <= 2**20, "a whole number, 1 or more"),
            ("threads", Integral, lambda v: 1 <= v <= 1024, "a whole number from 1 to 1024"),
            ("method", str, lambda v: v in METHODS, f"one of {', '.join(METHODS)}"),
            ("cluster", str, lambda v: v in CLUSTERINGS, " or ".join(CLUSTERINGS)),
            ("task", str, lambda v: v in TASKS, f"one of {', '.join(TASKS)}"),
            ("effort", str, lambda v: v in EFFORTS, f"one of {', '.join(EFFORTS)}"),
            ("moves", list, lambda v: v and all(str(x) in MOVES for x in v), f"some of {','.join(MOVES)}"),
            ("provider", str, lambda v: True, "a name"),
            ("keep", list, lambda v: all(isinstance(x, str) for x in v), "a pattern or a list of patterns"),
            ("epsilon", Real, lambda v: 0 < v < 0.5, "between 0 and 0.5"),
            ("ridge", Real, lambda v: 0 <= v < math.inf, "0 or more"),
            ("gamma", tuple, lambda v: len(v) == 3 and all(0 <= x < math.inf for x in v), "three numbers, 0 or more"),
            ("image_mean", tuple, lambda v: v and all(map(math.isfinite, v)), "finite"),
            ("image_std", tuple, lambda v: v and all(0 < x < math.inf for x in v), "more than 0"),
        ]
        plain: dict[type, Any] = {Integral: int, Real: float, object: lambda v: v}  # numpy's scalars are no JSON
        for name, kind, holds, wanted in rules:
            if (value := getattr(self, name)) is not None:
                if isinstance(value, bool) or not isinstance(value, kind) or not holds(value):
                    raise UsageError(f"{_flag(name)} must be {wanted}, not {value!r}")
                setattr(self, name, plain.get(kind, kind)(value))
        if not isinstance(self.quantize, bool):
            raise UsageError(f"quantize must be True or False, not {self.quantize!r}")
        if self.retention is not None and self.budgets:
            raise UsageError("--retention does not combine with --params or --macs")
        if sum(map(bool, (self.speedup, self.plan, self.retention or self.budgets))) > 1:
            raise UsageError("--speedup and --plan combine with no other target")
        for name in ("labels", "tokenizer", "text"):
            if self.data is None and getattr(self, name) is not None and (name != "text" or self.text):
                raise UsageError(f"--{name} describes the samples of --data, so it needs that too")
        if self.score and self.labels is not None:
            raise UsageError("give labels or a score function, not both")
        if self.max_drop and self.data is None and not self.score:
            raise UsageError("--max-drop needs real inputs, since synthetic ones say nothing of a score; pass --data")
        if "narrow" not in self.moves and (self.retention or self.layer or self.method != "auto"):
            raise UsageError("--retention, --layer and the named methods only narrow, so --moves must include narrow")
        if not all(pattern and 0 < value <= 1 for pattern, value in self.layer.items()):
            raise UsageError(f"--layer takes GLOB=R, with R {share}")
        if any(size < 0 for shape in self.input_shape.values() for size in shape):
            raise UsageError("--input-shape takes no negative sizes")
        if not all(-math.inf < low <= high < math.inf for low, high in self.input_range.values()):
            raise UsageError("--input-range takes finite LO,HI, the lower first")


def check_suffix(report: Path) -> str:
    if report.suffix.lower() not in (".json", ".html"):
        raise UsageError(f"--report takes a file that ends in .json or .html, not '{report}'")
    return report.suffix.lower()


def _flag(name: str) -> str:
    return name if name in ("gamma", "epsilon", "ridge", "score") else "--" + name.replace("_", "-")


def _is_path(value: object) -> bool:
    return isinstance(value, str | os.PathLike)


def _numbers[T](value: Any, kind: Callable[[Any], T]) -> tuple[T, ...]:
    if isinstance(value, bytes | Mapping | Set):
        raise TypeError("no sequence of numbers")
    return tuple(
        map(kind, value.split(",") if isinstance(value, str) else [value] if isinstance(value, Real) else value)
    )


def _whole(value: Any) -> int:
    return int(value) if isinstance(value, str) else operator.index(value)


def _pair(value: Any) -> tuple[float, float]:
    low, high = _numbers(value, float)
    return low, high


def _keyed[T](given: Any, separator: str, flag: str, form: str, convert: Callable[[Any], T]) -> dict[str, T]:
    """A mapping, the command's `NAME:VALUE` strings, or one value for every name (the key "")."""
    try:
        if isinstance(given, Mapping):
            return {str.__str__(name): convert(value) for name, value in given.items()}  # TypeError for other keys
        items: list[Any] = [given] if isinstance(given, str | bytes) else list(given)
        if not all(isinstance(item, str) for item in items):
            return {"": convert(items)}
        return {name: convert(value) for name, _, value in (item.rpartition(separator) for item in items)}
    except TypeError, ValueError, OverflowError:
        raise UsageError(f"{flag} takes {form}, not {given!r}") from None
