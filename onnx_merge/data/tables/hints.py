"""What a caller knows about a delimited file before it is read."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class CsvHints:
    """Evidence for finding a file's separator and header.

    Attributes:
        names: Column names that the header may hold, besides the usual ones such as "id" and "text".
        label: The name or number of the labels' column, if `--labels` gives one.
        input_sizes: For a table of numbers, how many columns each of the model's inputs takes (0 if that varies).
            None means that the cells may hold any text.
        allow_spaces: Whether spaces may separate the cells of a table that may hold text, as in "cat.png 3".
    """

    names: Sequence[str] = ()
    label: str | None = None
    input_sizes: Mapping[str, int] | None = None
    allow_spaces: bool = False

    @property
    def is_numeric(self) -> bool:
        """Whether the file is a table of numbers."""
        return self.input_sizes is not None

    @property
    def input_width(self) -> int | None:
        """How many columns the inputs take together, if that is known."""
        return total_width(self.input_sizes) if self.input_sizes is not None else None

    @property
    def expected_names(self) -> list[str]:
        """All the column names that the caller looks for."""
        return [*self.names, self.label] if self.label else list(self.names)


def total_width(input_sizes: Mapping[str, int]) -> int | None:
    """Return how many columns the inputs take together, or None if the size of one varies."""
    return sum(input_sizes.values()) if all(input_sizes.values()) else None
