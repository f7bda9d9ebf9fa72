"""Layers inside If, Loop and Scan: brought into one flat net, and put back.

The rest of the package sees none of this. It works through a `ModelView`, which `make_view` gives it.
"""

from .opening import make_view
from .view import ModelView

__all__ = ["ModelView", "make_view"]
