"""The report as one page that needs no other file and no script."""

from typing import Any

import jinja2

from ..errors import printable
from .lead import lead
from .model import Record
from .plot import curve_frame, trials_plot
from .words import findings, measure_headings, measures


def page(report: Record) -> str:
    """Fill in the template `page.html`."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=_without_control_characters,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    return environment.get_template("page.html").render(
        report=report,
        lead=lead(report),
        findings=findings(report),
        headings=measure_headings(report),
        measures=measures(report),
        plot=trials_plot(report),
        frame=curve_frame(report),
        narrowable=[group for group in report.groups if not group.left_alone],
        left_alone=[group for group in report.groups if group.left_alone],
    )


def _without_control_characters(value: Any) -> Any:
    """Make text from a model printable. The template's own markup is a subclass of `str`, and stays as it is."""
    return printable(value) if type(value) is str else value
