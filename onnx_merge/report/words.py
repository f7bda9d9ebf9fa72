"""The phrases that the text summary and the page share."""

import unicodedata
from dataclasses import dataclass

from .model import Report


def printable(text: str) -> str:
    """Control and direction characters as escapes, so that a name cannot drive a terminal or reorder a line."""
    return "".join(ascii(c)[1:-1] if unicodedata.category(c) in ("Cc", "Cf", "Cs", "Zl", "Zp") else c for c in text)


@dataclass(frozen=True)
class Measure:
    label: str
    before: str
    after: str
    share: float | None


def measures(report: Report) -> list[Measure]:
    """Each size of the original, beside the result's or, for an inspection, the smallest reachable."""
    other, rows = report.after or report.smallest, []
    for label, name in (
        ("Parameters", "params"),
        ("Multiply-accumulates", "macs"),
        ("Bytes", "bytes"),
        ("Latency", "latency_ms"),
    ):
        before, after = getattr(report.before, name), getattr(other, name)
        show = "{:,}"
        if name == "latency_ms":
            show = "{:.3g} ms" if (before or 0) < 100 else "{:,.0f} ms"
        if before is not None:
            rows.append(
                Measure(
                    label,
                    show.format(before),
                    "" if after is None else show.format(after),
                    after / before if before and after is not None else None,
                )
            )
    return rows


def findings(report: Report) -> list[str]:
    """The error, the inputs that it was measured on, and any remarks."""
    lines = []
    if report.error is not None and report.inputs:
        agreement = "" if report.agreement is None or report.lossless else f", top-1 agreement {report.agreement:.1%}"
        real = report.inputs.real_held_out
        kind = (
            "real inputs"
            if real == report.inputs.held_out
            else f"inputs, {real} of them real"
            if real
            else "synthetic inputs"
        )
        error = f"Error {report.error:.3g}{' (lossless)' if report.lossless else ''}{agreement}"
        lines.append(f"{error}, on {report.inputs.held_out:,} held-out {kind}.")
    if report.objection:
        lines.append(f"Without --max-error this would be refused: {report.objection}.")
    if inputs := report.inputs:
        counts = [
            f"{count:,} {kind}" for count, kind in ((inputs.real, "real"), (inputs.synthetic, "synthetic")) if count
        ]
        advice = (
            " Real ones (--data) give a better model and a truer error."
            if not inputs.real and not report.lossless
            else ""
        )
        lines += [f"Inputs: {' and '.join(counts)}.{advice}", *(f"Guessed: {guess}." for guess in inputs.guesses)]
    return [printable(line) for line in lines + [f"Note: {remark}." for remark in report.remarks]]
