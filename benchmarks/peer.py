"""`auto` beside onnxsim's pruning with its ridge refit: size, top-1 and time, both through their libraries.

    python benchmarks/peer.py [CASE_FOLDER ...]

onnxsim prunes to the retention, and `auto`, at quick effort, gets the fewest multiply-accumulates that it left.
"""

from collections.abc import Iterator
from time import perf_counter

from common import Case, cases, header, row  # switches telemetry off, so it comes before onnxsim

# isort: split
import numpy as np
import onnx
import onnxsim

from onnx_merge import compress, inspect

RETENTION = 0.3


def pruned(case: Case) -> Iterator[tuple[str, onnx.ModelProto, float]]:
    """Both of onnxsim's rankings, with their seconds. Its pruning misses a MatMul that was fused into a Gemm."""
    for ranking in ("l2", "Wanda"):
        start, data = perf_counter(), dict(np.load(case.calibration))
        skipped = ["fuse_matmul_add_bias_into_gemm_batched"]
        simple, _ = onnxsim.simplify(onnx.load(case.model), skipped_optimizers=skipped)
        count = len(next(iter(data.values())))
        feeds = [{name: x[at : at + 256] for name, x in data.items()} for at in range(0, count, 256)]
        if ranking == "l2":
            model = onnxsim.apply_structured_pruning(simple, 1 - RETENTION)
        else:
            model = onnxsim.apply_structured_wanda_pruning(simple, feeds, sparsity=1 - RETENTION)
        yield ranking, onnxsim.apply_pruning_finetune(simple, model, feeds), perf_counter() - start


header("Case", "Original", "Method", "Share of the multiply-accumulates", "Top-1", "Seconds")
for case in cases():
    name, original, full = case.folder.name, case.score(case.model), inspect(case.model).before.macs
    least = 1.0
    for ranking, model, seconds in pruned(case):
        least = min(least, share := inspect(model).before.macs / full)
        row(name, original, f"onnxsim, {ranking}", f"{share:.3f}", case.score(model), f"{seconds:.1f}")
        name = original = ""
    result = compress(case.model, macs=least, data=case.calibration, effort="quick", max_error=float("inf"))
    report = result.report
    row("", "", "`auto`, quick", f"{report.after.macs / full:.3f}", case.score(result.model), f"{report.seconds:.1f}")
