"""What a reader found, before the samples are drawn from it."""

from dataclasses import dataclass, field
from pathlib import Path

from ..labels.load import LabelList
from ..tables.columns import Column
from .fit import Extent, Rows


@dataclass
class Source:
    parts: list[Rows | Extent] = field(default_factory=list)  # in order; a mere extent where the limit left it unread
    complete: bool = True  # or an iterable holds more than was read
    files: list[Path] = field(default_factory=list)  # of a folder: one for each part
    labels: LabelList | None = None  # that the data holds itself
    ids: list[Column] = field(default_factory=list)  # what may identify its rows to a file of labels
    skipped: list[str] = field(default_factory=list)
    used: list[str] = field(default_factory=list)

    @property
    def extents(self) -> list[Extent]:
        return [part.extent if isinstance(part, Rows) else part for part in self.parts]
