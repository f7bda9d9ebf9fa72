"""What to tell the user about a result that was refused, or is less than they hoped for."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from ..errors import GateError
from ..options import MOVES, Options
from ..quality.evaluator import Verdict
from .moves import Moves

TRIES = 3  # of milder targets, before a refusal goes without one

# Builds a model, and gives its loss as a multiple of what is allowed; 0 if it passes.
Trial = Callable[[Options], float]


def refuse(verdict: Verdict, moves: Moves, options: Options, trial: Trial) -> GateError:
    """The error for a refused result, with the ways out. A milder target is named only if it passes a `trial`."""
    assert verdict.refusal
    remedies = [f"Pass {'more ' if verdict.real else ''}real inputs with --data"]
    if options.shrinks or options.sparsity:
        remedies.append(f"choose {_milder(options, moves, verdict.refusal.excess, trial)}")
    if options.shrinks and options.planned and set(options.moves) != set(MOVES):
        remedies.append("allow more --moves")
    if options.quantize:
        remedies.append("leave out --quantize")
    accepted = f"--max-error {1.01 * verdict.distance.error:.3g}"
    if verdict.score and options.max_drop and verdict.score.high > options.max_drop:
        accepted = f"--max-drop {1.01 * verdict.score.high:.3g}"
        if verdict.single:
            accepted = f"--max-error inf {accepted}"
    return GateError(
        f"{verdict.refusal.reason}, so nothing was written. {', '.join(remedies)}, or accept this loss with {accepted}"
    )


def remarks(verdict: Verdict, int8_gain: float | None, lossless: bool, options: Options) -> Iterator[str]:
    """Where the result is less than the user may have hoped for."""
    if (score := verdict.score) and options.max_drop and options.searches:
        noise = score.high - score.drop
        if lossless:
            yield f"no lossy model could be shown to be within --max-drop {options.max_drop:g}"
        if noise > options.max_drop / 2:
            needed = 2 * score.samples * (4 * noise / options.max_drop) ** 2
            yield (
                f"sampling noise takes {noise:.2g} of the {options.max_drop:g} points allowed; with about "
                f"{float(f'{needed:.2g}'):,.0f} samples it would take a quarter, and the model could be smaller"
            )
    if int8_gain and int8_gain < 1.05:
        yield "int8 is no faster here than the same model in float; it only makes the file smaller"


def _milder(options: Options, moves: Moves, excess: float, trial: Trial) -> str:
    """Words for a target that passes, where this one lost `excess` times what is allowed."""
    floors = {name: moves.least(name) / max(moves.costs[name].whole, 1) for name in options.budgets}
    for _ in range(TRIES):
        eased = _eased(options, floors, min(excess, 1e3))
        if not eased:
            break
        options = replace(options, **eased)
        excess = trial(options)
        if not excess:
            flags = " ".join(f"--{name} {share:g}" for name, share in eased.items())
            return f"a milder target ({flags} is likely to pass)"
    named = [name for name in (*options.budgets, "retention", "layer", "speedup", "sparsity") if getattr(options, name)]
    return f"a milder {' or '.join(f'--{name}' for name in named) or 'target'}"


def _eased(options: Options, floors: Mapping[str, float], excess: float) -> dict[str, Any]:
    """New values for the options that set the target, meant to lose `excess` times less; none if there are none.

    Above the `floors` that no budget reaches, the loss falls about as the odds of keeping to the power of two thirds.
    The energy of the smallest weights falls as the cube of their share.
    """
    if options.speedup or options.plan:
        return {}
    shares = options.budgets or ({"retention": options.retention} if options.retention else {})
    eased = {}
    for name, share in shares.items():
        floor = floors.get(name, 0.0)
        kept = max(share - floor, 5e-3 * (1 - floor))
        milder = floor + (1 - floor) / (1 + (1 - share) / kept / (1.5 * excess**1.5))
        eased[name] = max(share, min(float(f"{milder:.2g}"), 0.99))
    if options.sparsity:
        eased["sparsity"] = float(f"{options.sparsity / (1.5 * excess) ** (1 / 3):.2g}")
    return eased if any(share != getattr(options, name) for name, share in eased.items()) else {}
