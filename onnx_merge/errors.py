"""Every failure that the library raises, with the command's exit code for it."""

import unicodedata
from collections.abc import Callable
from typing import Any

# Unicode's categories for control and format characters, surrogates, and line and paragraph separators.
UNPRINTABLE_CATEGORIES = ("Cc", "Cf", "Cs", "Zl", "Zp")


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
    """Wraps an exception from the user's own code, such as a score function or a data iterator.

    It is no `Exception`, so no handler in this package catches it. The library's entry point raises its cause again.
    """


def call_user_code(function: Callable[..., Any], *arguments: Any) -> Any:
    """Call a function that the user supplied, and wrap any exception from it in a `CallerError`."""
    try:
        return function(*arguments)
    except Exception as error:
        raise CallerError from error


def translated(error: Exception) -> OnnxMergeError:
    """Return the library's error for an exception that nothing has handled."""
    if isinstance(error, MemoryError):
        return ModelError("out of memory; pass fewer --samples, or smaller inputs")
    if isinstance(error, OSError) and error.filename:
        return OutputError(f"cannot use '{error.filename}': {error.strerror}")
    return OnnxMergeError(f"unexpected {type(error).__name__}: {one_line(error)}")


def one_line(error: object, limit: int = 400) -> str:
    """Return another library's message as one line. Of more than `limit` characters, the middle is left out."""
    text = " ".join(str(error).split())
    if len(text) <= limit:
        return text
    return f"{text[: limit // 2]} ... {text[-limit // 2 :]}"


def printable(text: str) -> str:
    """Escape control and direction characters, so that a name cannot drive a terminal or reorder a line."""
    return "".join(map(_escaped, text))


def _escaped(character: str) -> str:
    if unicodedata.category(character) in UNPRINTABLE_CATEGORIES:
        return ascii(character)[1:-1]  # without the quotes
    return character
