"""What the package knows about each ONNX operator.

All that is known about one op is one `Op` record. Start at `record.py`, which explains the record's rules and how to
add an op. `table.py` lists the records, and `tracing.py` applies their unit rules to a whole net. The other modules
hold the rules, one family of ops each.
"""

from .record import Op
from .table import OPS, ORT, is_pointwise, is_quantised, op_of
from .tracing import trace
from .weighted import QUANTISED

__all__ = ["OPS", "ORT", "QUANTISED", "Op", "is_pointwise", "is_quantised", "op_of", "trace"]
