"""The table of sizes and the closing sentences, which the text summary and the page share."""

import math
import shlex
from dataclasses import dataclass

from ..errors import printable
from ..quality.lengths import TextLengths
from .lead import measured_on
from .model import Inputs, Record
from .phrases import share_of_spread

WHOLE_MILLISECONDS = 100  # from this latency up, no decimals are shown


@dataclass(frozen=True)
class Measure:
    """One row of the table of sizes."""

    label: str
    before: str
    after: str  # empty if it is unknown
    share: float | None  # after / before


def measures(report: Record) -> list[Measure]:
    """Return each size of the original, beside the result's or, for an inspection, the smallest reachable."""
    before = report.before
    after = report.after or report.smallest
    rows = [
        _measure("Parameters", before.params, after.params, "{:,}"),
        _measure("Multiply-accumulates", before.macs, after.macs, "{:,}"),
    ]
    if before.bytes is not None:
        rows.append(_measure("Bytes", before.bytes, after.bytes, "{:,}"))
    if before.latency_ms is not None:
        rows.append(_latency(before.latency_ms, after.latency_ms, report.latency_ratio))
    return rows


def measure_headings(report: Record) -> list[str]:
    """Return the headings over the two sides of the measures."""
    if report.other:
        return ["Original", "Other"]
    return ["Before", "After" if report.after else "Smallest reachable"]


def _measure(label: str, before: float, after: float | None, template: str) -> Measure:
    """Make a row, whose numbers are written by the `template`."""
    if after is None:
        return Measure(label, template.format(before), "", None)
    return Measure(label, template.format(before), template.format(after), after / before if before else None)


def _latency(before: float, after: float | None, ratio: list[float] | None) -> Measure:
    """Make the row of latencies. Its share is the median `ratio` of several rounds, and its label has their range."""
    template = "{:.3g} ms" if before < WHOLE_MILLISECONDS else "{:,.0f} ms"
    if not ratio:
        return _measure("Latency", before, after, template)
    low, median, high = ratio
    return Measure(f"Latency (range {low:.0%} to {high:.0%})", template.format(before), template.format(after), median)


def findings(report: Record) -> list[str]:
    """Return a sentence each for the task, the error, the inputs that it was measured on, and any remarks."""
    lines = []
    if report.possible and not report.after:
        lines.append(f"Other ways to shrink it (see --moves): {'; '.join(report.possible)}.")
    if report.task:
        hint = "" if report.options["task"] else " (detected; if that is wrong, set --task)"
        lines.append(f"Task: {report.task}{hint}.")
    if report.error is not None and report.inputs:
        lines += _error_lines(report, report.error, report.inputs)
    if report.text_lengths:
        lines.append(_lengths_line(report.text_lengths))
    if report.objection:
        start = "The default gate would refuse it" if report.other else "Without your limit this would be refused"
        lines.append(f"{start}: {report.objection}.")
    if report.inputs:
        lines += _input_lines(report.inputs)
    if report.rebuild:
        options = shlex.join(report.rebuild)
        lines.append(f"Timings vary between runs. To get exactly this model again, replace --speedup with: {options}")
    lines += [f"Note: {remark}." for remark in report.remarks]
    return [printable(line) for line in lines]


def _error_lines(report: Record, error: float, inputs: Inputs) -> list[str]:
    """Say how far the outputs moved, and on what. The number in brackets is the one that `--max-error` limits."""
    if not math.isfinite(error):
        finding = "The outputs are not finite, or have another shape than the original's"
    elif error == 0:
        finding = "The outputs did not move"
    elif report.lossless:
        finding = "The outputs moved by rounding alone"
    else:
        finding = f"The outputs moved by {share_of_spread(error)} of their spread"
    detail = f"lossless, error {error:.3g}" if report.lossless else f"error {error:.3g}"
    noun = "real input" if inputs.real_held_out else "synthetic input"
    lines = [f"{finding} ({detail}), on {measured_on(report, inputs.held_out, noun)}."]
    if not inputs.real_held_out and not report.lossless:
        lines.append("The loss on real inputs is unknown. Pass a few hundred with --data, or score the result.")
    return lines


def _lengths_line(lengths: TextLengths) -> str:
    """Say how long the judged texts were, and how far the outputs moved on longer ones."""
    line = f"Those texts have {lengths.shortest:,} to {lengths.longest:,} tokens."
    if not lengths.longer:
        return line
    errors = ", ".join(f"{share_of_spread(each.error)} at {each.tokens:,} tokens" for each in lengths.longer)
    return f"{line} On longer ones, joined from them, the outputs moved by {errors}."


def _input_lines(inputs: Inputs) -> list[str]:
    """Count the inputs, and list what was used, skipped or guessed in reading or making them."""
    counts = []
    if inputs.real:
        counts.append(f"{inputs.real:,} real")
    if inputs.synthetic:
        counts.append(f"{inputs.synthetic:,} synthetic")
    total = " and ".join(counts)
    if inputs.found > inputs.real:
        total += f"; {inputs.found:,} were read"
    return [
        f"Inputs: {total}.",
        *(f"Used: {phrase}." for phrase in inputs.used),
        *(f"Skipped: {phrase}." for phrase in inputs.skipped),
        *(f"Guessed, for the synthetic inputs: {phrase}." for phrase in inputs.guesses),
    ]
