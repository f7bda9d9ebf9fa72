"""The time of every method, through the library and the command, beside onnxsim's prune and ridge refit.

python benchmarks/speed.py [CASE_FOLDER ...]
"""

import tempfile
from pathlib import Path
from time import perf_counter

import numpy as np
import onnx
import onnxsim
from common import Case, cases, command, header, row

from onnx_merge import compress

RETENTION = 0.3


def peer(case: Case) -> onnx.ModelProto:
    simple, data = onnxsim.simplify(onnx.load(case.model))[0], dict(np.load(case.calibration))
    feeds = [
        {name: x[at : at + 256] for name, x in data.items()} for at in range(0, len(next(iter(data.values()))), 256)
    ]
    return onnxsim.apply_pruning_finetune(simple, onnxsim.apply_structured_pruning(simple, 1 - RETENTION), feeds)


header("Case", "Method", "Top-1", "Library, s", "Command, s")
for case in cases():
    start = perf_counter()
    model = peer(case)
    seconds = perf_counter() - start
    row(case.folder.name, "onnxsim l2 + ridge", case.score(model), seconds, "")
    for method in ("auto", "m-logit", "m-av", "l2"):
        start = perf_counter()
        result = compress(case.model, retention=RETENTION, method=method, data=case.calibration, max_error=float("inf"))
        seconds = perf_counter() - start
        with tempfile.TemporaryDirectory() as folder:
            options = ["--retention", RETENTION, "--method", method, "--data", case.calibration, "--max-error", "inf"]
            row(
                case.folder.name,
                method,
                case.score(result.model),
                seconds,
                command(case.model, Path(folder, "out.onnx"), *options)[0],
            )
