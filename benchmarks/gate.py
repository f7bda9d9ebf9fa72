"""Sweeps from mild to ruinous compression, and holds the default gate's verdicts against the real loss of score.

    python benchmarks/gate.py [CASE_FOLDER ...]

A case may list its own runs in `sweep.json`, as keywords for `compress`, with `"data": true` for its real inputs.
"""

import json

from common import cases, header, row

from onnx_merge import compress

DEFAULT = [{"retention": share} for share in (0.6, 0.15, 0.06)]
DEFAULT += [{"retention": share, "data": True} for share in (0.3, 0.03)]

header("Case", "Target", "Inputs", "Error", "Agreement", "Before", "After", "Verdict")
for case in cases():
    name, original, sweep = case.folder.name, case.score(case.model), case.folder / "sweep.json"
    for run in json.loads(sweep.read_text()) if sweep.exists() else DEFAULT:
        result = compress(
            case.model, **run | {"data": case.calibration if "data" in run else None}, effort="quick", max_error=1e9
        )
        report, score = result.report, case.score(result.model)
        allowed = 0.05 if "data" in run else 0.1
        wrong = original - score < 1 if report.objection else score < (1 - allowed) * original
        verdict = ("refused" if report.objection else "written") + ", wrongly" * wrong
        target = " ".join(f"--{key} {value}" for key, value in run.items() if key not in ("data", "samples"))
        agreement = "" if report.agreement is None else f"{report.agreement:.0%}"
        inputs = f"{report.inputs.real:,}" if report.inputs.real else "none"
        row(name, f"`{target}`", inputs, report.error, agreement, f"{original:.1f}", f"{score:.1f}", verdict)
        name = ""
