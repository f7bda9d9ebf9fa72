"""Brief runs of the planner, with the checks that every result must pass."""

from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import onnx
import pytest
from helpers import normal

from onnx_merge import compress, inspect
from onnx_merge.passes import tokens
from onnx_merge.settings import EFFORTS, SETTINGS


@contextmanager
def brief(training=0):
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(EFFORTS, "quick", replace(EFFORTS["quick"], base=1e15, most=training, probed=0.01))
        patch.setattr(SETTINGS, "enough_real", 0)
        patch.setattr(SETTINGS, "least_rows", 1000)
        # On models this small, the nodes that merge tokens take longer than merging saves.
        patch.setattr(tokens, "SMALL_NODES", 0)
        patch.setattr(tokens, "COPIES", 0)
        yield


def planned(model, data, training=0, slack=0.01, **options):
    """The result meets its budgets, and its reported work is at most `slack` over the true one."""
    with brief(training):
        result = compress(model, data=data, **{"max_error": np.inf, "effort": "quick", "threads": 1} | options)
    onnx.checker.check_model(result.model, full_check=True)
    report, written = result.report, inspect(result.model, data=data, moves="narrow", threads=1).before
    scales = 0 if "params" in options else 4 * ops(result.model).count("Resize")
    assert written.params == report.after.params <= options.get("params", 1) * report.before.params + scales
    assert "macs" not in options or report.after.macs <= options["macs"] * report.before.macs
    assert written.macs <= report.after.macs <= written.macs + slack * report.before.macs
    return result


def done(result):
    return [(action.move, action.name) for action in result.report.moves]


def ops(model):
    return [node.op_type for node in model.graph.node]


def low_rank(*shape, rank=2, noise=0.005):
    """A weight near this rank in the channel form, and so near `rank` times its row of taps in the spatial form."""
    inner = int(np.prod(shape[1:]))
    matrix = normal(shape[0], rank) @ normal(rank, inner, seed=1) / rank**0.5 + noise * normal(shape[0], inner, seed=2)
    return (matrix / inner**0.5).reshape(shape)
