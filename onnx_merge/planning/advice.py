"""What to tell the user about a result that was refused, or is less than they hoped for."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from ..errors import GateError
from ..options import Options
from ..quality.evaluator import Verdict
from ..settings import SETTINGS
from .moves import Moves

ROUNDING_MARGIN = 1.01  # so that a limit which is printed with three digits is still met
MOST_EXCESS = 1e3  # a larger one, or an infinite one, eases the target no further
EASING_MARGIN = 1.5  # a milder target is meant to lose this many times less than it may
LEAST_KEPT = 5e-3  # of the range above a budget's floor, so that its odds are not 0
MILDEST_SHARE = 0.99

# Builds a model with some options, and gives its loss as a multiple of what is allowed; 0 if it passes.
type TryTarget = Callable[[Options], float]


def refuse(verdict: Verdict, moves: Moves, options: Options, try_target: TryTarget) -> GateError:
    """Return the error for a refused result, with the ways out. A milder target is named only if it has passed."""
    assert verdict.refusal
    remedies = ["Pass more real inputs with --data" if verdict.real else "Pass real inputs with --data"]
    if options.shrinks or options.sparsity:
        remedies.append(f"choose {_milder_target(options, moves, verdict.refusal.excess, try_target)}")
    if options.shrinks and options.planned and options.limits_moves:
        remedies.append("allow more --moves")
    if options.quantize:
        remedies.append("leave out --quantize")
    accepted = f"--max-error {ROUNDING_MARGIN * verdict.distance.error:.3g}"
    if verdict.score and options.max_drop and verdict.score.high > options.max_drop:
        accepted = f"--max-drop {ROUNDING_MARGIN * verdict.score.high:.3g}"
        if verdict.single:
            accepted = f"--max-error inf {accepted}"
    return GateError(
        f"{verdict.refusal.reason}, so nothing was written. {', '.join(remedies)}, or accept this loss with {accepted}"
    )


def remarks(verdict: Verdict, int8_gain: float | None, lossless: bool, options: Options) -> Iterator[str]:
    """Say where a result that is written is less than the user may have hoped for."""
    score = verdict.score
    if score and options.max_drop and options.searches:
        if lossless:
            yield f"no lossy model could be shown to be within --max-drop {options.max_drop:g}"
        if score.noise > options.max_drop / 2:
            yield (
                f"sampling noise takes {score.noise:.2g} of the {options.max_drop:g} points allowed. More samples "
                f"would allow a smaller model: about {score.samples_for(options.max_drop / 4)} would do"
            )
    if int8_gain and int8_gain < SETTINGS.least_int8_gain:
        yield "int8 is no faster here than the same model in float; it only makes the file smaller"


def _milder_target(options: Options, moves: Moves, excess: float, try_target: TryTarget) -> str:
    """Return words for a target that passes, where this one lost `excess` times what is allowed."""
    floors = {name: moves.least(name) / max(moves.costs[name].whole, 1) for name in options.budgets}
    for _ in range(SETTINGS.milder_tries):
        eased = _eased(options, floors, min(excess, MOST_EXCESS))
        if not eased:
            break
        options = replace(options, **eased)
        excess = try_target(options)
        if not excess:
            flags = " ".join(f"--{name} {share:g}" for name, share in eased.items())
            return f"a milder target ({flags} is likely to pass)"
    targets = (*options.budgets, "retention", "layer", "speedup", "sparsity")
    flags = " or ".join(f"--{name}" for name in targets if getattr(options, name))
    return f"a milder {flags or 'target'}"


def _eased(options: Options, floors: Mapping[str, float], excess: float) -> dict[str, Any]:
    """Return new values for the options that set the target, meant to lose `excess` times less, if there are any.

    Above the `floors` that no budget reaches, the loss falls about as the odds of keeping to the power of two thirds.
    The energy of the smallest weights falls as the cube of their share.
    """
    if options.speedup or options.plan:
        return {}
    shares = {"retention": options.retention} if options.retention else options.budgets
    eased = {}
    for name, share in shares.items():
        floor = floors.get(name, 0.0)
        kept = max(share - floor, LEAST_KEPT * (1 - floor))
        odds_of_cutting = (1 - share) / kept / (EASING_MARGIN * excess**1.5)
        milder = floor + (1 - floor) / (1 + odds_of_cutting)
        eased[name] = max(share, min(_two_digits(milder), MILDEST_SHARE))
    if options.sparsity:
        eased["sparsity"] = _two_digits(options.sparsity / (EASING_MARGIN * excess) ** (1 / 3))
    return eased if any(share != getattr(options, name) for name, share in eased.items()) else {}


def _two_digits(number: float) -> float:
    return float(f"{number:.2g}")
