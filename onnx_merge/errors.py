"""Every failure that the library raises, with the command's exit code for it."""

import unicodedata
from collections.abc import Callable
from typing import Any


class OnnxMergeError(Exception):
    """The base of all failures. The message names the cause and, where there is one, the remedy."""

    exit_code = 1


class ModelError(OnnxMergeError):
    """The model cannot be read, checked or run."""


class DataError(OnnxMergeError):
    """The calibration inputs cannot be read or do not fit the model."""


class OutputError(OnnxMergeError):
    """A file cannot be written."""


class UsageError(OnnxMergeError):
    """The options are out of range or contradict each other."""

    exit_code = 2


class TargetError(OnnxMergeError):
    """The target cannot be reached."""

    exit_code = 3


class GateError(TargetError):
    """The narrowed model is too far from the original, or its distance could not be measured."""


class CallerError(BaseException):
    """Carries its cause, an exception of the caller's own code, past every handler to the library's entry."""


def callers(function: Callable[..., Any], *arguments: Any) -> Any:
    """Call the caller's own code."""
    try:
        return function(*arguments)
    except Exception as error:
        raise CallerError from error


def translated(error: Exception) -> OnnxMergeError:
    """What to raise for an exception that nothing has handled."""
    if isinstance(error, MemoryError):
        return ModelError("out of memory; pass fewer --samples, or smaller inputs")
    if isinstance(error, OSError) and error.filename:
        return OutputError(f"cannot use '{error.filename}': {error.strerror}")
    return OnnxMergeError(f"unexpected {type(error).__name__}: {one_line(error)}")


def one_line(error: object, limit: int = 400) -> str:
    """Another library's message, fit to be part of ours."""
    text = " ".join(str(error).split())
    return text if len(text) <= limit else f"{text[: limit // 2]} ... {text[-limit // 2 :]}"


def printable(text: str) -> str:
    """Control and direction characters as escapes, so that a name cannot drive a terminal or reorder a line."""
    return "".join(ascii(c)[1:-1] if unicodedata.category(c) in ("Cc", "Cf", "Cs", "Zl", "Zp") else c for c in text)
