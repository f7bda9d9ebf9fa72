"""What the summary and the page say first: the score, the speed, and the figures that fit the task."""

import math

from ..errors import printable
from ..passes import resolution
from ..quality.classes import Shortfall
from ..quality.figures import LOW_COSINE, Figures, Worst
from ..quality.score import Drop
from .model import Record
from .phrases import capitalised, counted, percentage, share_of_spread

CLEAR_FACTOR = 1.02  # a model is called faster or slower only if it is so by this much in every round of timing


def lead(report: Record) -> list[str]:
    """Return the first lines of the report. There are none for an inspection."""
    headline = []
    if report.score:
        headline.append(_score(report, report.score))
    if report.latency_ratio:
        headline.append(_speed(report.latency_ratio))

    lines = []
    if headline:
        lines.append(" ".join(headline))
    for action in report.moves:
        if action.move == resolution.MOVE:
            lines.append(
                f"The model now shrinks each picture {action.detail}, and so sees less detail. "
                "Its inputs and outputs keep their shapes."
            )
    figures = _figures(report)
    if figures:
        lines.append(capitalised("; ".join(figures)) + ".")
    if report.weakest:
        lines.append(_most_affected(report.weakest))
    if report.figures and report.figures.worst:
        samples = ", ".join(_worst_sample(sample, report.task) for sample in report.figures.worst)
        lines.append(f"Samples that changed most, by their place in the data (from 0): {samples}.")
    return [printable(line) for line in lines]


def measured_on(report: Record, count: int, noun: str) -> str:
    """Count the samples that a figure was measured on. A comparison fits nothing, so it holds none out."""
    return counted(count, noun if report.other else f"held-out {noun}")


def _score(report: Record, score: Drop) -> str:
    """Word the score before and after, and the drop with its interval."""
    is_gain = score.drop < 0
    verb = "gained" if is_gain else "lost"
    is_users_own = not score.samples  # so its units are unknown, and it has no interval
    subject = capitalised(score.name)
    if score.before is not None and score.after is not None:
        digits = ".4g" if is_users_own else ".2f"
        subject += f" {score.before:{digits}} -> {score.after:{digits}}"
    if is_users_own:
        return f"{subject}: {abs(score.drop):.3g} {verb}."

    # The interval is always of the loss, so that its upper end is the worst case. A gain is a loss below 0.
    of_what = " for the loss:" if is_gain else ""
    change = f"{abs(score.drop):.2f} points {verb} (80% interval{of_what} {score.low:.2f} to {score.high:.2f})"
    subject += f" on {measured_on(report, score.samples, 'sample')}"
    if score.estimated:
        return f"{subject} without labels: an estimate of {change}."
    return f"{subject}: {change}."


def _speed(latency_ratio: list[float]) -> str:
    """Word the change of speed, from the lowest, median and highest latency as a share of the original's."""
    if latency_ratio[0] > CLEAR_FACTOR:
        low, median, high = latency_ratio
        word = "slower"
    else:
        low, median, high = (1 / ratio for ratio in reversed(latency_ratio))
        word = "faster" if low > CLEAR_FACTOR else "as fast"
    digits = ".2f" if median < 2 else ".1f"
    return f"{median:{digits}}x {word} ({low:{digits}} to {high:{digits}} in repeated timings)."


def _figures(report: Record) -> list[str]:
    """Return a clause for each figure that fits the task."""
    clauses = []
    figures = report.figures
    if figures and figures.cells_kept is not None and report.task != "detection":
        clauses.append(f"{percentage(figures.cells_kept)} of the original's confident predictions are kept")
    if report.agreement is not None:
        agreement = percentage(report.agreement)
        if report.task == "detection":
            clauses.append(f"{agreement} of the original's confident detections are kept")
        else:
            clauses.append(f"{agreement} of the answers are the same as the original's (top-1 agreement)")
    if figures:
        clauses += _regression_figures(figures)
        clauses += _embedding_figures(figures)
    return clauses


def _regression_figures(figures: Figures) -> list[str]:
    if figures.r2 is None:
        return []
    clauses = [f"R² against the original {figures.r2:.4f}"]
    if math.isfinite(figures.error_p99):
        clauses.append(
            f"99% of the samples moved by {share_of_spread(figures.error_p99)} of the outputs' spread at most"
        )
    return clauses


def _embedding_figures(figures: Figures) -> list[str]:
    clauses = []
    if figures.cosine is not None:
        clauses.append(f"mean cosine {figures.cosine:.3f} between old and new embeddings")
        low_share = percentage(figures.cosine_under or 0)
        clauses.append(
            f"{low_share} of the samples are under {LOW_COSINE}, and the lowest 5% under {figures.cosine_p5:.3f}"
        )
    if figures.neighbours is not None:
        clauses.append(f"{percentage(figures.neighbours)} of the nearest neighbours stay the same")
    return clauses


def _most_affected(weakest: Shortfall) -> str:
    """Name the output column or class that loses most."""
    if weakest.lost == 0:
        return "None of the outputs or classes that are checked one by one is estimated to lose anything."
    lost = percentage(min(weakest.lost, 1))
    return f"Most affected: {weakest.what} of '{weakest.part}', which fell by an estimated {lost}."


def _worst_sample(sample: Worst, task: str | None) -> str:
    """Give a sample's number, and in brackets its file and what changed."""
    if sample.changed and task == "classification":
        detail = "class changed"
    elif sample.changed:
        noun = "token" if task == "language" else "prediction"
        detail = f"{counted(sample.changed, noun)} changed"
    elif sample.cosine is not None:
        detail = f"cosine {sample.cosine:.3f}"
    else:
        detail = f"error {sample.error:.2g}"
    if sample.origin:
        detail = f"{sample.origin}: {detail}"
    return f"{sample.index} ({detail})"
