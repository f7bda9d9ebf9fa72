"""Int8 for a finished net. The layers that suffer most, and those that it would slow down, compute in float."""

from .quantiser import Quantiser, check

__all__ = ["Quantiser", "check"]
