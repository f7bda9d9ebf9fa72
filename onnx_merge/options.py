"""The options of a run, checked once at the entry. The command and the library share them."""

import math
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from numbers import Integral, Real
from pathlib import Path
from typing import Any

from .errors import UsageError
from .option_parsing import parse_by_name, parse_numbers, parse_range, parse_shape, parse_whole_number
from .settings import EFFORTS

CLUSTERINGS = ("weight", "activation")
TASKS = ("classification", "regression", "embedding", "detection", "segmentation", "language")
MOVES = ("narrow", "factor", "tokens", "blocks", "resolution")
MAX_SAMPLES = 1_000_000
LIBRARY_ONLY = ("gamma", "epsilon", "ridge", "score")  # the command has no flags for these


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
    """All options of a run. `docs/reference.md` explains each. `Options.of` builds a checked instance."""

    # The target
    retention: float | None = None
    params: float | None = None
    macs: float | None = None
    max_error: float | None = None
    max_drop: float | None = None
    speedup: float | None = None
    plan: Sequence[int] | None = None
    quantize: bool = False

    # The samples, real or synthetic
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

    # How to reach the target
    method: str = "auto"
    cluster: str = "weight"
    sparsity: float = 0.0
    keep: Sequence[str] = ()
    layer: Mapping[str, float] = field(default_factory=dict)
    round_to: int | None = None
    task: str | None = None
    effort: str = "normal"
    moves: Sequence[str] = MOVES

    # Where models run
    provider: str | None = None
    threads: int | None = None

    # Numerical constants, which only the library sets
    gamma: tuple[float, float, float] = (1.0, 1.0, 1.0)
    epsilon: float = 1e-5
    ridge: float | None = None

    @classmethod
    def of(cls, keywords: Mapping[str, Any]) -> Options:
        """Parse and check keywords, of which any may be None for its default. Raises `UsageError`."""
        known = [option.name for option in fields(cls)]
        unknown = keywords.keys() - set(known)
        if unknown:
            raise UsageError(f"unknown option '{min(unknown)}'; the options are {', '.join(known)}")
        options = cls(**{name: value for name, value in keywords.items() if value is not None})
        if keywords.get("moves") is None:
            options.moves = options.default_moves
        options._parse()
        options._check_single_values()
        options._check_combinations()
        options._check_named_values()
        return options

    @property
    def narrowing(self) -> Method:
        """The record of the method that `--method` names."""
        return METHODS[self.method]

    @property
    def reading(self) -> DataOptions:
        """The part of the options that the data readers need."""
        return DataOptions(**{option.name: getattr(self, option.name) for option in fields(DataOptions)})

    @property
    def default_moves(self) -> list[str]:
        """The moves where `--moves` is not given. Only real pictures can show that fine detail is not needed."""
        return [move for move in MOVES if move != "resolution" or self.data is not None]

    @property
    def limits_moves(self) -> bool:
        """Whether `--moves` leaves out any that are usually allowed."""
        return not set(self.moves).issuperset(self.default_moves)

    @property
    def budgets(self) -> dict[str, float]:
        """The size limits that were given, as shares of the original: `{"macs": 0.5}` for `--macs 0.5`."""
        shares = {"params": self.params, "macs": self.macs}
        return {name: share for name, share in shares.items() if share is not None}

    @property
    def planned(self) -> bool:
        """Whether the planner decides how much to cut from each layer.

        It does unless `--retention` or `--layer` dictates the widths, and no target for the whole model is given.
        """
        if self.budgets or self.speedup or self.plan:
            return True
        return not (self.retention or self.layer)

    @property
    def searches(self) -> bool:
        """Whether the run searches for the most compressed model within `--max-error` or `--max-drop`.

        It does if such a limit is the only target. Beside another target, the limit only accepts or rejects the result.
        """
        if self.retention or self.budgets or self.layer or self.sparsity or self.speedup or self.plan:
            return False
        limits_error = self.max_error is not None and math.isfinite(self.max_error)
        return bool(self.max_drop) or limits_error

    @property
    def shrinks(self) -> bool:
        """Whether a size or speed target asks for less than the whole model. `--retention 1`, for one, does not."""
        if self.speedup or self.plan:
            return True
        shares = (self.retention or 1, *self.budgets.values(), *self.layer.values())
        return min(shares) < 1

    @property
    def measures_loss(self) -> bool:
        """Whether the run must measure the result's quality: it may change the outputs, or is asked to score them."""
        changes_outputs = self.shrinks or self.searches or self.sparsity or self.quantize
        scores_outputs = self.max_drop or self.labels is not None
        return bool(changes_outputs or scores_outputs)

    def recorded(self) -> dict[str, Any]:
        """Return the options as plain JSON values. An object that is not a path is shown by the name of its type."""
        record = {option.name: getattr(self, option.name) for option in fields(self)}
        for name in ("data", "labels", "score", "tokenizer"):
            value = record[name]
            if value is not None:
                record[name] = str(value) if _is_path(value) else type(value).__name__
        return record

    def _parse(self) -> None:
        """Bring the forms that an option may come in, such as the command's strings, into the form of its field."""
        self.keep = _as_list(self.keep)
        self.text = _as_list(self.text)
        if isinstance(self.moves, str):
            self.moves = self.moves.split(",")
        elif isinstance(self.moves, Iterable):
            self.moves = list(self.moves)
        self.input_shape = parse_by_name(self.input_shape, ":", "--input-shape", "NAME:1,3,224,224", parse_shape)
        self.input_range = parse_by_name(self.input_range, ":", "--input-range", "[NAME:]LO,HI", parse_range)
        self.layer = parse_by_name(self.layer, "=", "--layer", "GLOB=R", float)
        for name in ("image_mean", "image_std", "gamma"):
            self._parse_numbers(name, float)
        self._parse_numbers("plan", parse_whole_number)

    def _parse_numbers(self, name: str, convert: Callable[[Any], float]) -> None:
        value = getattr(self, name)
        if value is None:
            return
        try:
            setattr(self, name, parse_numbers(value, convert))
        except TypeError, ValueError, OverflowError:
            raise UsageError(f"{_flag(name)} takes numbers, separated by commas") from None

    def _check_single_values(self) -> None:
        """Check each option by its rule, and give it a built-in type."""
        for rule in _RULES:
            value = getattr(self, rule.name)
            if value is not None:
                setattr(self, rule.name, rule.checked(value))
        if not isinstance(self.quantize, bool):
            raise UsageError(f"quantize must be True or False, not {self.quantize!r}")

    def _check_combinations(self) -> None:
        """Refuse options that contradict each other, or that need another one."""
        if self.retention is not None and self.budgets:
            raise UsageError("--retention does not combine with --params or --macs")
        targets = [target for target in (self.speedup, self.plan, self.retention or self.budgets) if target]
        if len(targets) > 1:
            raise UsageError("--speedup and --plan combine with no other target")
        if self.data is None:
            descriptions = {"labels": self.labels, "tokenizer": self.tokenizer, "text": self.text or None}
            for name, value in descriptions.items():
                if value is not None:
                    raise UsageError(f"--{name} describes the samples of --data, so it needs that too")
        if self.score and self.labels is not None:
            raise UsageError("give labels or a score function, not both")
        if self.max_drop and self.data is None and not self.score:
            raise UsageError("--max-drop needs real inputs, since synthetic ones say nothing of a score; pass --data")
        if "narrow" not in self.moves and (self.retention or self.layer or not self.narrowing.recovers):
            raise UsageError("--retention, --layer and the named methods only narrow, so --moves must include narrow")

    def _check_named_values(self) -> None:
        """Check the options that hold a value for each layer or input."""
        if not all(pattern and _is_share(retention) for pattern, retention in self.layer.items()):
            raise UsageError(f"--layer takes GLOB=R, with R {_SHARE}")
        if any(size < 0 for shape in self.input_shape.values() for size in shape):
            raise UsageError("--input-shape takes no negative sizes")
        if not all(-math.inf < low <= high < math.inf for low, high in self.input_range.values()):
            raise UsageError("--input-range takes finite LO,HI, the lower first")


def check_suffix(report: Path) -> str:
    """Return the suffix of a report's file in lower case, or raise `UsageError` if it names no format."""
    suffix = report.suffix.lower()
    if suffix not in (".json", ".html"):
        raise UsageError(f"--report takes a file that ends in .json or .html, not '{report}'")
    return suffix


def _flag(name: str) -> str:
    """Return an option's name as messages spell it."""
    if name in LIBRARY_ONLY:
        return name
    return "--" + name.replace("_", "-")


def _as_list(value: Any) -> list[Any]:
    if isinstance(value, Iterable) and not isinstance(value, str):
        return list(value)
    return [value]


def _is_path(value: object) -> bool:
    return isinstance(value, str | os.PathLike)


def _is_share(value: float) -> bool:
    return 0 < value <= 1


def _are_strings(values: Iterable[object]) -> bool:
    return all(isinstance(value, str) for value in values)


@dataclass(frozen=True)
class _OptionRule:
    """What the value of one option must be."""

    name: str
    kind: type
    holds: Callable[[Any], bool]
    wanted: str  # completes the message "--name must be ..."

    def checked(self, value: Any) -> Any:
        """Return the value with a built-in type, since numpy's scalars cannot be written as JSON."""
        if isinstance(value, bool) or not isinstance(value, self.kind) or not self.holds(value):
            raise UsageError(f"{_flag(self.name)} must be {self.wanted}, not {value!r}")
        if self.kind is object:
            return value
        built_in: dict[type, type] = {Integral: int, Real: float}
        return built_in.get(self.kind, self.kind)(value)


_SHARE = "more than 0 and at most 1"
_RULES = [
    _OptionRule("retention", Real, _is_share, _SHARE),
    _OptionRule("params", Real, _is_share, _SHARE),
    _OptionRule("macs", Real, _is_share, _SHARE),
    _OptionRule("max_error", Real, lambda x: x >= 0, "0 or more, or inf"),
    _OptionRule("max_drop", Real, lambda x: 0 < x < math.inf, "more than 0"),
    _OptionRule("speedup", Real, lambda x: 1 < x < math.inf, "more than 1"),
    _OptionRule("score", object, callable, "a function of one argument"),
    _OptionRule("tokenizer", object, _is_path, "the path of a tokenizer.json"),
    _OptionRule("text", list, lambda x: len(x) <= 2 and _are_strings(x), "one column's name, or two"),
    _OptionRule("sparsity", Real, lambda x: 0 <= x < 1, "at least 0 and under 1"),
    _OptionRule("samples", Integral, lambda x: 1 <= x <= MAX_SAMPLES, f"a whole number from 1 to {MAX_SAMPLES}"),
    _OptionRule("seed", Integral, lambda x: 0 <= x < 2**32, f"a whole number from 0 to {2**32 - 1}"),
    _OptionRule("round_to", Integral, lambda x: 1 <= x <= 2**20, "a whole number, 1 or more"),
    _OptionRule("threads", Integral, lambda x: 1 <= x <= 1024, "a whole number from 1 to 1024"),
    _OptionRule("method", str, lambda x: x in METHODS, f"one of {', '.join(METHODS)}"),
    _OptionRule("cluster", str, lambda x: x in CLUSTERINGS, " or ".join(CLUSTERINGS)),
    _OptionRule("task", str, lambda x: x in TASKS, f"one of {', '.join(TASKS)}"),
    _OptionRule("effort", str, lambda x: x in EFFORTS, f"one of {', '.join(EFFORTS)}"),
    _OptionRule("moves", list, lambda x: x and all(str(move) in MOVES for move in x), f"some of {','.join(MOVES)}"),
    _OptionRule("provider", str, lambda _: True, "a name"),
    _OptionRule("keep", list, _are_strings, "a pattern or a list of patterns"),
    _OptionRule("epsilon", Real, lambda x: 0 < x < 0.5, "between 0 and 0.5"),
    _OptionRule("ridge", Real, lambda x: 0 <= x < math.inf, "0 or more"),
    _OptionRule(
        "gamma", tuple, lambda x: len(x) == 3 and all(0 <= y < math.inf for y in x), "three numbers, 0 or more"
    ),
    _OptionRule("image_mean", tuple, lambda x: x and all(map(math.isfinite, x)), "finite"),
    _OptionRule("image_std", tuple, lambda x: x and all(0 < std < math.inf for std in x), "more than 0"),
]
