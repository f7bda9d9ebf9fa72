"""What to tell the user about a result that was refused, or is less than they hoped for."""

from collections.abc import Iterator, Mapping

from ..errors import GateError
from ..options import Options
from ..quality.jury import Verdict
from .moves import Moves


def enforce(verdict: Verdict, moves: Moves, options: Options) -> None:
    if not (refusal := verdict.refusal):
        return
    floors = {name: moves.least(name) / max(moves.costs[name].whole, 1) for name in options.budgets}
    accepted = f"--max-error {1.01 * verdict.distance.error:.3g}"
    if verdict.score and options.max_drop and verdict.score.high > options.max_drop:
        accepted = f"--max-drop {1.01 * verdict.score.high:.3g}"
    raise GateError(
        f"{refusal.reason}, so nothing was written. Pass {'more ' * verdict.real}real inputs with --data, choose "
        f"{_milder(options, floors, refusal.excess)}, or accept this loss with {accepted}"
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


def _milder(options: Options, floors: Mapping[str, float], excess: float) -> str:
    """A target that is likely to pass, where this one lost `excess` times what is allowed.

    Above the `floors` that no budget reaches, the loss falls about as the odds of keeping to the power of two thirds.
    """
    targets = options.budgets or ({"retention": options.retention} if options.retention else {})
    if not targets or not excess < 1e6:
        return "a milder target"
    found = []
    for name, share in targets.items():
        kept = max(share - (floor := floors.get(name, 0.0)), 5e-3 * (1 - floor))
        milder = floor + (1 - floor) / (1 + (1 - share) / kept / (1.5 * excess**1.5))
        found.append(f"--{name} {min(float(f'{milder:.2g}'), 0.99):g}")
    return f"a milder target ({' '.join(found)} is likely to pass)"
