"""Compares the command with quantising alone, as a user of onnxruntime would do it.

    python benchmarks/quantise.py CASE_FOLDER... [--alone] [target options of the command]

`--alone` leaves the command out. onnxruntime's preprocessing needs sympy.
"""

import itertools
import logging
import sys
import tempfile
from collections.abc import Iterator
from contextlib import chdir
from pathlib import Path

from common import Case, command, header, row

# isort: split
import numpy as np
import onnx
from joblib import cpu_count
from onnxruntime import quantization as q

from onnx_merge.costs.stopwatch import latencies
from onnx_merge.runtime.engine import Engine

SAMPLES = 256  # for the static ranges


class Reader(q.CalibrationDataReader):
    def __init__(self, data: dict[str, np.ndarray]) -> None:
        count = min(SAMPLES, len(next(iter(data.values()))))
        self._feeds = ({name: x[at : at + 1] for name, x in data.items()} for at in range(count))

    def get_next(self) -> dict[str, np.ndarray] | None:
        return next(self._feeds, None)


def alone(case: Case, data: dict[str, np.ndarray], out: Path) -> Iterator[str]:
    """Writes `out` in each scheme that applies, and yields its name."""
    ready, model = out.with_name("ready.onnx"), case.model
    try:
        with chdir(out.parent):  # where it fails, it leaves a copy of the model in the working folder
            q.quant_pre_process(model, ready)
    except Exception as error:  # it raises all kinds, and its manual then says to skip this step
        print(f"{case.folder.name}: no symbolic shapes ({error})", file=sys.stderr)
        q.quant_pre_process(case.model, ready, skip_symbolic_shape=True)
    for per_channel, words in ((False, ""), (True, ", per channel")):
        q.quantize_static(ready, out, Reader(data), per_channel=per_channel, activation_type=q.QuantType.QUInt8)
        yield f"`quantize_static`{words}"
        if {node.op_type for node in onnx.load(ready).graph.node} & {"MatMul", "Gemm"}:
            q.quantize_dynamic(ready, out, ["MatMul", "Gather", "Attention"], per_channel)  # ConvInteger is slow
            yield f"`quantize_dynamic`{words}"


def ours(case: Case, target: list[str], out: Path) -> Iterator[str]:
    for options in [[], target][: 1 + bool(target)]:
        lifted = [] if any(word.startswith("--max-") for word in options) or not options else ["--max-error", "inf"]
        out.unlink(missing_ok=True)
        command(case.model, out, "--data", case.calibration, "--quantize", *lifted, *options)
        yield f"`{' '.join(['onnx-merge --quantize', *options])}`"


def speed_up(case: Case, out: Path, data: dict[str, np.ndarray], size: int) -> float | str:
    first = onnx.load(case.model, load_external_data=False).graph.input[0].type.tensor_type.shape.dim[0].dim_value
    if first > 0 and first != size:
        return "–"
    feed, engine = {name: x[:size] for name, x in data.items()}, Engine(threads=cpu_count())
    sessions = [engine.open(model) for model in (case.model, out)]
    for session in sessions:
        session.run(feed)
    return 1 / latencies(*sessions, feed)[1][1]


folders = list(itertools.takewhile(lambda word: not word.startswith("-"), sys.argv[1:]))
target = [word for word in sys.argv[1 + len(folders) :] if word != "--alone"]
if not folders:
    sys.exit(__doc__)
logging.disable(logging.WARNING)
header("Case", "Model", "Score", "Speed-up, batch 1", "Speed-up, batch 8")
for case in (Case(Path(folder)) for folder in folders):
    data = dict(np.load(case.calibration))
    row(case.folder.name, "original", case.score(case.model), 1.0, 1.0)
    with tempfile.TemporaryDirectory() as folder:
        out = Path(folder, "out.onnx")
        for name in itertools.chain(alone(case, data, out), () if "--alone" in sys.argv else ours(case, target, out)):
            row(case.folder.name, name, case.score(out), *(speed_up(case, out, data, size) for size in (1, 8)))
