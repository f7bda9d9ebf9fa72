"""Top-1 against the number of real inputs, beside the methods that need none.

python benchmarks/few_samples.py [CASE_FOLDER ...]
"""

from common import cases, header, row

from onnx_merge import compress

RETENTION = 0.1
COUNTS = (16, 64, 256, 10_000)

header("Network", "Original", "l2", "m-av", "m-logit", "auto, no data", *(f"auto, {count:,}" for count in COUNTS))
for case in cases():
    runs = [{"method": method} for method in ("l2", "m-av", "m-logit", "auto")]
    runs += [{"data": case.calibration, "samples": count} for count in COUNTS]
    scores = [
        case.score(compress(case.model, retention=RETENTION, max_error=float("inf"), **run).model) for run in runs
    ]
    row(case.folder.name, case.score(case.model), *scores)
