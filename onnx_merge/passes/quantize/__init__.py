"""Int8 for a finished net. `quantiser.py` tells the steps in order."""

from .eligibility import check, check_flat
from .quantiser import Quantiser

__all__ = ["Quantiser", "check", "check_flat"]
