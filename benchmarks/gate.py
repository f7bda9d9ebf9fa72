"""Sweeps from mild to ruinous compression, and holds the default gate's verdicts against the real loss of score.

    python benchmarks/gate.py [CASE_FOLDER ...]

A case may name its own targets in `sweep.json`, as a list of keywords for `compress`.
"""

import json

from common import cases, header, row

from onnx_merge import compress

DEFAULT = [{"retention": share} for share in (0.3, 0.1, 0.04, 0.015)]

header("Case", "Target", "Inputs", "Error", "Agreement", "Variety", "Original", "Score", "Verdict", "Wrong")
for case in cases():
    original, sweep = case.score(case.model), case.folder / "sweep.json"
    for target in json.loads(sweep.read_text()) if sweep.exists() else DEFAULT:
        for data in (
            [None, case.calibration] if "data" not in target else [case.calibration if target["data"] else None]
        ):
            result = compress(case.model, **target | {"data": data}, max_error=float("inf"))
            report, score = result.report, case.score(result.model)
            refused = report.objection is not None
            wrong = original - score < 2 if refused else score < 0.75 * original
            label = " ".join(f"{name} {value}" for name, value in target.items() if name != "data")
            row(
                case.folder.name, label, "real" if data else "none", report.error, report.agreement, report.variety,
                original, score, "refused" if refused else "written", "yes" if wrong else "",
            )  # fmt: skip
