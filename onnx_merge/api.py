"""The library: `compress`, `inspect` and `compare`."""

import errno
import os
from collections.abc import Callable
from contextvars import copy_context
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from joblib import cpu_count

from . import comparison, host, pipeline
from .errors import CallerError, ModelError, OnnxMergeError, OutputError, UsageError, call_user_code, translated
from .io import save
from .io.load import ModelSource
from .options import AUTO, Options
from .progress import Progress, listener
from .report.document import Report
from .runtime.engine import Engine


class Result:
    """A validated model, and the report of how it was made."""

    def __init__(self, outcome: pipeline.Outcome) -> None:
        self.report: Report = outcome.report
        self._outcome = outcome

    @cached_property
    def model(self) -> onnx.ModelProto:
        """The model with all its weights in memory. `save` writes the model as validated, not edits made to this."""
        return _guarded(self._outcome.verified.parts.whole)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the model, and beside a large one its weights as `PATH.data`. A failure leaves `path` as it was."""
        if not isinstance(path, str | os.PathLike):
            raise UsageError(f"save takes a path, not {type(path).__name__}")
        _guarded(lambda: self._save(Path(path)))

    def _save(self, path: Path) -> None:
        save.check_apart(path, self.report.data_files)
        verified = self._outcome.verified
        weight_files = self._outcome.weight_files
        if _is_among(path, weight_files):
            raise OutputError(f"cannot write '{path}': it holds the input's weights")
        with save.staged(path) as file:
            if verified.content is None:
                data_file = save.data_file_name(path, {*weight_files, *self.report.data_files})
                save.write_external(verified.parts, file, data_file)
            else:
                file.write_bytes(verified.content)


def compress(model: ModelSource, *, progress: Progress | None = None, **options: Any) -> Result:
    """Compress a model, given as the path of its file or folder, or as a `ModelProto`, which is never changed.

    The keywords match the command's options, which `docs/reference.md` lists. With no target, the reduction is
    lossless. `progress` is called with a task, the steps done and their total.

    Raises an `OnnxMergeError`, or whatever `data` or `progress` raised.
    """
    checked = Options.of(options)
    return Result(_run(pipeline.compress, model, checked, progress))


def inspect(model: ModelSource, *, predict: bool = False, progress: Progress | None = None, **options: Any) -> Report:
    """List a model's groups and its smallest reachable size. With `predict`, add the predicted error at each size."""
    checked = Options.of(options)
    targets = [checked.retention, checked.budgets, checked.max_drop, checked.speedup, checked.plan, checked.quantize]
    if any(targets) or checked.max_error is not None or checked.narrowing is not AUTO:
        raise UsageError("--inspect takes no target and no method")
    if not isinstance(predict, bool | np.bool_):
        raise UsageError(f"predict must be True or False, not {predict!r}")
    return _run(partial(pipeline.inspect, predict=predict), model, checked, progress)


def compare(model: ModelSource, other: ModelSource, *, progress: Progress | None = None, **options: Any) -> Report:
    """Report on `other` against `model`, which has the same inputs and outputs. Every sample of `data` is judged."""
    checked = Options.of(options)
    comparison.check_options(checked)
    _check_model(other, "the other model")
    return _run(partial(comparison.compare, other=other), model, checked, progress)


def _is_among(path: Path, files: set[Path]) -> bool:
    """Whether a path names one of some resolved `files`, be it through a link."""
    if path.resolve() in files:
        return True
    return path.exists() and any(file.exists() and path.samefile(file) for file in files)


def _check_model(model: object, label: str) -> None:
    if not isinstance(model, str | os.PathLike | onnx.ModelProto):
        raise ModelError(f"{label} must be a path or an onnx.ModelProto, not {type(model).__name__}")


def _run[T](job: Callable[..., T], model: object, options: Options, progress: Progress | None) -> T:
    """Do a job on a model, with a limit on the threads and a progress listener that hold for this call alone."""
    _check_model(model, "the model")
    if progress is not None and not callable(progress):
        raise UsageError(f"progress must be a function (task, done, total), not {progress!r}")

    def work() -> T:
        listener.set(partial(call_user_code, progress) if progress else None)
        threads = options.threads or cpu_count()  # which heeds a container's limit
        with host.limited_threads(threads):
            return job(model, options, Engine.named(options.provider, threads))

    return _guarded(lambda: copy_context().run(work))


def _guarded[T](work: Callable[[], T]) -> T:
    """Do some work so that it prints nothing, and raises only our errors or the caller's own."""
    try:
        # Overflow and ill conditioning show in the measured error and the final checks; warnings would only print.
        with np.errstate(all="ignore"), host.muted_warnings():
            return work()
    except CallerError as carrier:
        theirs = carrier.__cause__ or carrier
    except OnnxMergeError:
        raise
    except Exception as error:
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise OutputError(f"cannot use a temporary file: {error.strerror}; TMPDIR names where they go") from error
        raise translated(error) from error
    raise theirs  # outside the handler, which would change its context
