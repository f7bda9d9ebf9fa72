"""Runs the command on one case with the gate lifted, and prints a row of the accuracy table.

    python benchmarks/accuracy.py CASE_FOLDER TARGET... [--no-data] [options of the command]

The columns: case, target, real inputs, score before and after, speed-up, seconds, and the default gate's verdict.
"""

import json
import sys
import tempfile
from pathlib import Path

from common import Case, command, row

# isort: split
import numpy as np
import onnx
from joblib import cpu_count

from onnx_merge.costs.stopwatch import latencies
from onnx_merge.runtime.engine import Engine

if len(sys.argv) < 3:
    sys.exit(__doc__)
case, target = Case(Path(sys.argv[1])), [word for word in sys.argv[2:] if word != "--no-data"]
data = [] if "--no-data" in sys.argv else ["--data", case.calibration]
with tempfile.TemporaryDirectory() as folder:
    out, file = Path(folder, "out.onnx"), Path(folder, "report.json")
    seconds, _ = command(case.model, out, "--max-error", "inf", *data, *target, "--report", file)
    report, scores = json.loads(file.read_text()), [case.score(model) for model in (case.model, out)]
    size = 1 if onnx.load(out, load_external_data=False).graph.input[0].type.tensor_type.shape.dim[0].dim_value else 8
    feed, engine = {name: x[:size] for name, x in np.load(case.calibration).items()}, Engine(threads=cpu_count())
    ratio = latencies(engine.open(case.model), engine.open(out), feed)[1][1]
inputs, speed_up = f"{report['inputs']['real']:,}" if data else "none", f"{1 / ratio:.1f}"
verdict = "refused" if report["objection"] else "written"
row(case.folder.name, f"`{' '.join(target)}`", inputs, *scores, speed_up, f"{seconds:.0f}", verdict)
