"""Puts a merged model through the tools that follow in a build, and scores what each gives.

python benchmarks/composes.py [CASE_FOLDER ...]
"""

import tempfile
from pathlib import Path

from common import cases, header, row  # switches telemetry off, so it comes before onnxsim

# isort: split
import onnx
import onnxsim
import onnxslim
from onnxruntime.quantization import QuantType, quantize_dynamic

from onnx_merge import compress

header("Case", "Original", "Merged", "Then onnxslim", "Then onnxsim", "Then 8-bit weights")
with tempfile.TemporaryDirectory() as folder:
    merged, quantised = Path(folder, "merged.onnx"), Path(folder, "quantised.onnx")
    for case in cases():
        compress(case.model, retention=0.5, data=case.calibration, samples=2000).save(merged)
        quantize_dynamic(merged, quantised, weight_type=QuantType.QUInt8)
        later = [onnxslim.slim(onnx.load(merged)), onnxsim.simplify(onnx.load(merged))[0], quantised]
        for model in later:
            onnx.checker.check_model(model, full_check=True)
        row(case.folder.name, *map(case.score, [case.model, merged, *later]))
