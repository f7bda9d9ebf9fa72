"""What the summary and the page say first: the score, the speed, and the figures that fit the task."""

from ..errors import printable
from ..quality.figures import LOW_COSINE, Worst
from ..quality.score import Drop
from .model import Record

CLEAR = 1.02  # a model is called faster or slower only if it is so by this much in every round


def lead(report: Record) -> list[str]:
    head = [_score(report, report.score) if report.score else "", _speed(report.latency_ratio)]
    lines = [" ".join(filter(None, head)), capital("; ".join(_figures(report)))]
    lines[1] += "." * bool(lines[1])
    if weakest := report.weakest:
        lost = _share(min(weakest.lost, 1))
        lines.append(f"Most affected: {weakest.what} of '{weakest.part}', which fell by an estimated {lost}.")
    if report.figures and report.figures.worst:
        lines.append(f"Worst samples, counting from 0: {', '.join(_worst(report, x) for x in report.figures.worst)}.")
    return [printable(line) for line in lines if line]


def capital(text: str) -> str:
    return text[:1].upper() + text[1:]


def counted(report: Record, count: int, noun: str) -> str:
    """A comparison fits nothing, so it holds nothing out."""
    return f"{count:,} {'' if report.other else 'held-out '}{noun}{'s' * (count != 1)}"


def _score(report: Record, score: Drop) -> str:
    name, gained = capital(score.name), score.drop < 0
    show, verb = "{:.2f}" if score.samples else "{:.4g}", "gained" if gained else "lost"
    if score.before is not None and score.after is not None:
        name += f" {show.format(score.before)} -> {show.format(score.after)}"
    if not score.samples:
        return f"{name}: {abs(score.drop):.3g} {verb}."
    low, high = (0 - score.high, 0 - score.low) if gained else (score.low, score.high)
    change = f"{abs(score.drop):.2f} points {verb} (80% interval {low:.2f} to {high:.2f})"
    start = f"{name} on {counted(report, score.samples, 'sample')}"
    return f"{start} without labels: an estimate of {change}." if score.estimated else f"{start}: {change}."


def _speed(ratio: list[float] | None) -> str:
    """`ratio` is after/before: the lowest, median and highest."""
    if not ratio:
        return ""
    slower = ratio[0] > CLEAR
    low, middle, high = ratio if slower else [1 / x for x in reversed(ratio)]
    show = "{:.2f}" if middle < 2 else "{:.1f}"
    word = "slower" if slower else "faster" if low > CLEAR else "as fast"
    return f"{show}x {word} ({show} to {show}).".format(middle, low, high)


def _share(share: float) -> str:
    """A few samples among many are never rounded to none, or to all."""
    return f"{min(max(share, 0.001), 0.999):.1%}" if 0 < share < 1 else f"{share:.0%}"


def _figures(report: Record) -> list[str]:
    found, figures = [], report.figures
    if figures and figures.cells_kept is not None and report.task != "detection":
        found.append(f"{_share(figures.cells_kept)} of the confident cells kept")
    if report.agreement is not None:
        words = "{} of the confident cells kept" if report.task == "detection" else "top-1 agreement {}"
        found.append(words.format(_share(report.agreement)))
    if figures and figures.r2 is not None:
        found.append(f"R² against the original {figures.r2:.4f}")
        found.append(f"99% of the samples are within {figures.error_p99:.2g} of its standard deviation")
    if figures and figures.cosine is not None:
        found.append(f"mean cosine {figures.cosine:.3f}")
        under = f"{_share(figures.cosine_under or 0)} of the samples are under {LOW_COSINE}"
        found.append(f"{under}, and the lowest 5% under {figures.cosine_p5:.3f}")
    if figures and figures.neighbours is not None:
        found.append(f"{_share(figures.neighbours)} of the nearest neighbours stay")
    return found


def _worst(report: Record, sample: Worst) -> str:
    detail = f"error {sample.error:.2g}" if sample.cosine is None else f"cosine {sample.cosine:.3f}"
    if sample.changed and report.task == "classification":
        detail = "class changed"
    elif sample.changed:
        detail = f"{sample.changed:,} {'token' if report.task == 'language' else 'cell'}{'s' * (sample.changed > 1)}"
    return f"{sample.index} ({f'{sample.origin}: ' if sample.origin else ''}{detail})"
