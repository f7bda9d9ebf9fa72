"""The report as a summary for the terminal."""

import io

from rich.console import Console
from rich.table import Table

from ..errors import printable
from .lead import lead
from .model import GroupReport, Record
from .words import findings, measure_headings, measures

UNLIMITED_WIDTH = 100_000  # names are never cut or wrapped, so that they can be copied into --keep and --layer


def summary(report: Record) -> str:
    """Return the leading lines, then the tables of groups, moves and sizes, and then the findings."""
    tables = []
    if report.groups:
        tables.append(_groups_table(report))
    if report.moves:
        tables.append(_moves_table(report))
    tables.append(_sizes_table(report))
    lines = [*lead(report), "", *_rendered(tables), *findings(report)]
    return "\n".join(lines).strip("\n")


def _groups_table(report: Record) -> Table:
    """List each group of units with what a run left of it or, for an inspection, with its share of the model."""
    has_result = report.after is not None
    middle = ["After", "Layer error"] if has_result else ["Params", "MACs"]
    headings = ["Group", "Kind", "Width", "Dead", *middle, "Left alone because"]
    rows = [_group_row(group, has_result) for group in report.groups]
    return _table(headings, rows, text_columns={0, 1, 6})


def _group_row(group: GroupReport, has_result: bool) -> list[str]:
    kind = f"residual {group.kind}" if group.residual else group.kind
    if has_result:
        error = "" if group.error is None else f"{group.error:.3f}"
        middle = [f"{group.width_after:,}", error]
    else:
        middle = [f"{group.params_share:.1%}", f"{group.macs_share:.1%}"]
    return [group.name, kind, f"{group.width:,}", f"{group.dead:,}", *middle, group.left_alone or ""]


def _moves_table(report: Record) -> Table:
    """List what was done besides narrowing."""
    rows = [[action.move, action.name, action.detail] for action in report.moves]
    return _table(["Move", "Where", "What"], rows, text_columns={0, 1, 2})


def _sizes_table(report: Record) -> Table:
    """List the sizes before and after."""
    rows = []
    for measure in measures(report):
        share = "" if measure.share is None else f"{measure.share:.1%}"
        rows.append([measure.label, measure.before, measure.after, share])
    return _table(["", *measure_headings(report), "Share"], rows, text_columns={0})


def _table(headings: list[str], rows: list[list[str]], text_columns: set[int]) -> Table:
    """Make a table without borders. The `text_columns` are aligned left, and the others right."""
    table = Table(box=None, pad_edge=False, header_style=None)
    for index, heading in enumerate(headings):
        table.add_column(heading, justify="left" if index in text_columns else "right", no_wrap=True)
    for row in rows:
        table.add_row(*(printable(cell) for cell in row))
    return table


def _rendered(tables: list[Table]) -> list[str]:
    """Return the lines of some tables as plain text, with an empty line after each table."""
    text = io.StringIO()
    console = Console(
        file=text,
        width=UNLIMITED_WIDTH,
        markup=False,
        emoji=False,
        highlight=False,
        color_system=None,
        force_jupyter=False,
    )
    for table in tables:
        console.print(table, "")
    return [line.rstrip() for line in text.getvalue().splitlines()]
