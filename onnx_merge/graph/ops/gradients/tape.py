"""`Tape` lies in `graph.tape`."""

from ...tape import Tape

__all__ = ["Tape"]
