"""The library: `compress` and `inspect`."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from threadpoolctl import threadpool_limits

from . import pipeline
from .errors import ModelError, OutputError, UsageError
from .model import save
from .model.load import ModelSource
from .options import Options, Progress
from .report.model import Report


class Result:
    """A validated model, and the report of how it was made."""

    def __init__(self, outcome: pipeline.Outcome) -> None:
        self.report: Report = outcome.report
        self._outcome = outcome

    @cached_property
    def model(self) -> onnx.ModelProto:
        """The model with all its weights in memory. `save` writes the model as validated, not edits made to this."""
        return self._outcome.verified.parts.whole()

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the model, and beside a large one its weights as `PATH.data`. A failure leaves `path` as it was."""
        path, verified, protected = Path(path), self._outcome.verified, self._outcome.weight_files
        if path.resolve() in protected:
            raise OutputError(f"cannot write '{path}': it holds the input's weights")
        with save.staged(path) as file:
            if verified.content is None:
                save.write_external(verified.parts, file, save.data_file_name(path, protected))
            else:
                file.write_bytes(verified.content)


def compress(model: ModelSource, *, progress: Progress | None = None, **options: Any) -> Result:
    """Narrow a model, given as a path or a `ModelProto`, which is never changed.

    The keywords match the command's options: `retention`, `params`, `macs`, `max_error`, `data`, `samples`, `seed`,
    `input_shape`, `input_range`, `image_mean`, `image_std`, `method`, `cluster`, `sparsity`, `keep`, `layer`,
    `round_to`, `provider` and `threads`; `gamma`, `epsilon` and `ridge` tune the methods. With no target, the
    reduction is lossless. `progress` is called with a task, the steps done and their total.

    Raises a subclass of `OnnxMergeError`.
    """
    checked = Options.of(options)
    with _running(model, checked):
        return Result(pipeline.compress(model, checked, progress or _silent))


def inspect(model: ModelSource, *, predict: bool = False, progress: Progress | None = None, **options: Any) -> Report:
    """List a model's groups and its smallest reachable size. With `predict`, add the predicted error at each size."""
    checked = Options.of(options)
    if checked.retention or checked.budgets or checked.max_error is not None or checked.method != "auto":
        raise UsageError("--inspect takes no target and no method")
    with _running(model, checked):
        return pipeline.inspect(model, checked, progress or _silent, predict)


def _silent(task: str, done: int, total: int) -> None:
    pass


@contextmanager
def _running(model: object, options: Options) -> Iterator[None]:
    if not isinstance(model, str | os.PathLike | onnx.ModelProto):
        raise ModelError(f"the model must be a path or an onnx.ModelProto, not {type(model).__name__}")
    try:
        # Overflow shows in the measured error and the final checks; numpy's warnings would only print.
        with threadpool_limits(options.threads), np.errstate(all="ignore"):
            yield
    except OSError as error:
        raise OutputError(f"cannot use a temporary file: {error.strerror}; TMPDIR names where they go") from error
    except MemoryError as error:
        raise ModelError("out of memory; pass fewer --samples, or smaller inputs") from error
