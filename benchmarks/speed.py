"""Seconds for every method and mode, through the library and through the command.

python benchmarks/speed.py [CASE_FOLDER ...]
"""

import tempfile
from pathlib import Path
from time import perf_counter
from typing import Any

from common import Case, cases, command, header, row

from onnx_merge import compress, inspect

LOSSY = {"retention": 0.3, "max_error": float("inf")}
MODES: dict[str, dict[str, Any]] = {  # `data` stands for the case's
    "`--inspect`": {"inspect": True},
    "`--inspect` with the curve": {"inspect": True, "predict": True, "data": True},
    "lossless": {},
    "`--sparsity 0.5`": {"sparsity": 0.5, "max_error": float("inf")},
    "`auto`": LOSSY | {"data": True},
    "`auto`, `--effort quick`": LOSSY | {"data": True, "effort": "quick"},
    "`auto`, no data": LOSSY,
    "`auto`, `--macs 0.3`": {"macs": 0.3, "max_error": float("inf"), "data": True},
    "`auto`, `--max-error 0.1`": {"max_error": 0.1, "data": True},
    "`m-logit`": LOSSY | {"method": "m-logit", "data": True},
    "`m-logit` by activation": LOSSY | {"method": "m-logit", "cluster": "activation", "data": True},
    **{f"`{method}`": LOSSY | {"method": method} for method in ("m-av", "l1", "l2", "random")},
}


def seconds(case: Case, mode: dict[str, Any], folder: Path) -> tuple[float, float]:
    options = {name: case.calibration if name == "data" else value for name, value in mode.items()}
    inspects, predicts = options.pop("inspect", False), options.pop("predict", False)
    start = perf_counter()
    if inspects:
        inspect(case.model, predict=predicts, **options)
    else:
        compress(case.model, **options).save(folder / "out.onnx")
    library = perf_counter() - start
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    flags += [f"--report={folder / 'page.html'}"] * predicts
    return library, command(case.model, "--inspect" if inspects else folder / "out.onnx", *flags)[0]


chosen = cases()
compress(chosen[0].model, method="m-av", **LOSSY)  # the library's times leave the imports out
header("Mode", *(f"{case.folder.name}, {way}" for case in chosen for way in ("library", "command")))
with tempfile.TemporaryDirectory() as name:
    for label, mode in MODES.items():
        row(label, *(f"{time:.1f}" for case in chosen for time in seconds(case, mode, Path(name))))
