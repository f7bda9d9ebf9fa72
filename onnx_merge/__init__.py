"""Make a trained ONNX model smaller and faster: no labels and no framework."""

import os
import sys
from typing import TYPE_CHECKING, Any

from .errors import DataError, GateError, ModelError, OnnxMergeError, OutputError, TargetError, UsageError

if TYPE_CHECKING:
    from .api import Report, Result, compare, compress, inspect

# onnxruntime sends usage events, with the model's names, unless it finds this variable as it loads.
if "ORT_DISABLE_TELEMETRY" not in os.environ:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    if "onnxruntime" in sys.modules:
        sys.modules["onnxruntime"].disable_telemetry_events()

__all__ = [
    "DataError",
    "GateError",
    "ModelError",
    "OnnxMergeError",
    "OutputError",
    "Report",
    "Result",
    "TargetError",
    "UsageError",
    "compare",
    "compress",
    "inspect",
]


def __getattr__(name: str) -> Any:
    """numpy, onnx and onnxruntime load on first use, so that `--help` answers at once."""
    if name not in __all__:
        raise AttributeError(f"module 'onnx_merge' has no attribute '{name}'")
    from . import api

    return getattr(api, name)
