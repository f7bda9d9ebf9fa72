"""Make a trained ONNX model smaller and faster: no framework, no labels, no training run."""

from typing import TYPE_CHECKING, Any

from .errors import DataError, GateError, ModelError, OnnxMergeError, OutputError, TargetError, UsageError

if TYPE_CHECKING:
    from .api import Report, Result, compress, inspect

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
    "compress",
    "inspect",
]


def __getattr__(name: str) -> Any:
    """numpy, onnx and onnxruntime load on first use, so that `--help` answers at once."""
    if name not in __all__:
        raise AttributeError(f"module 'onnx_merge' has no attribute '{name}'")
    from . import api

    return getattr(api, name)
