"""What the package knows about each ONNX operator.

All that is known about one op is one `Op` record. Start at `record.py`, which explains the record's rules and how to
add an op. `table.py` lists the records, and `tracing.py` applies their unit rules to a whole net. The other modules
hold the rules, one family of ops each.
"""

from .record import Op, Trait
from .table import OPS, ORT, has_trait, is_pointwise, is_quantised, op_of, op_types
from .tracing import REFUSAL_KEY, trace
from .weighted import QUANTISED

__all__ = [
    "OPS",
    "ORT",
    "QUANTISED",
    "REFUSAL_KEY",
    "Op",
    "Trait",
    "has_trait",
    "is_pointwise",
    "is_quantised",
    "op_of",
    "op_types",
    "trace",
]
