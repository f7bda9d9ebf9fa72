"""What a reader found, before the samples are drawn from it."""

from dataclasses import dataclass, field
from pathlib import Path

from ..labels.values import LabelList
from ..tables.columns import Column
from .input_shapes import DataBlock, Extent


@dataclass
class Source:
    """All the data that was given, in its own order.

    Attributes:
        parts: One for each array, file or feed. A part that is not needed for the draw is left unread, and only its
            `Extent` is kept, so that positions and labels still line up.
        is_complete: False if an iterable holds more than was read.
        files: For a folder, the file of each part.
        labels: The labels that the data holds itself.
        ids: The columns that may identify its rows to a file of labels.
        skipped: For the summary, what was left out and why.
        used: For the summary, the sidecar files that were followed, and how the labels were matched.
    """

    parts: list[DataBlock | Extent] = field(default_factory=list)
    is_complete: bool = True
    files: list[Path] = field(default_factory=list)
    labels: LabelList | None = None
    ids: list[Column] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)
    used: list[str] = field(default_factory=list)

    @property
    def extents(self) -> list[Extent]:
        """The size of each part."""
        return [part.extent if isinstance(part, DataBlock) else part for part in self.parts]

    @property
    def sample_count(self) -> int:
        """How many samples the parts hold, read or not."""
        return sum(part.count for part in self.parts)

    @property
    def row_count(self) -> int:
        """How many rows the parts hold. That is more than the samples where the model's batch size is fixed."""
        return sum(extent.rows for extent in self.extents)
