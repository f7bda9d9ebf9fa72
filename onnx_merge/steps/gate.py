"""Refuses a model that is too far from the original."""

import numpy as np

from ..errors import GateError, ModelError
from ..graph.net import Net
from ..report.model import Report
from .calibration import Calibration
from .job import Job

MAX_ERROR = 0.7
# On synthetic inputs the limit runs between these: the fewer classes they reach, the less of the model they test.
SYNTHETIC_ERRORS = (0.1, 0.35)
FULL_VARIETY = 0.75
MIN_AGREEMENT = 0.75
MIN_SYNTHETIC_AGREEMENT = 0.7  # noise often lies near a boundary between classes
HARMLESS_ERROR = 0.1  # under this, top-1 changes only between near ties, or the output is no classification


def check_exact(job: Job, data: Calibration, net: Net) -> None:
    """Lossless reduction may differ from the original by rounding alone."""
    half = np.float16 in job.structure.seen.dtype.values()
    distance = data.reference.distance(net, relative_to_size=True)
    if distance.error > (2e-2 if half else 1e-3):
        raise ModelError(
            f"deleting dead units moved the outputs by {distance.error:.2g} of their size, which is more than rounding "
            "should, so nothing was written; --keep leaves a group alone"
        )


def check_lossy(report: Report, max_error: float | None) -> None:
    assert report.error is not None and report.inputs
    if max_error is None:
        cause = objection(report)
    else:
        cause = f"the error {report.error:.3g} is over --max-error {max_error:g}" if report.error > max_error else None
    if cause:
        more = "more real inputs" if report.inputs.real else "real inputs"
        raise GateError(
            f"{cause}, so nothing was written. Pass {more} with --data, choose a milder target, "
            "or accept the loss with --max-error"
        )


def objection(report: Report) -> str | None:
    """Why the default gate refuses a result, if it does. `docs/targets.md` gives the evidence for the limits."""
    assert report.error is not None and report.inputs
    kind, limit, least = "held-out inputs", MAX_ERROR, MIN_AGREEMENT
    if not report.inputs.real:
        variety = FULL_VARIETY if report.variety is None else report.variety
        kind, limit = "synthetic inputs", float(np.interp(variety, (0, FULL_VARIETY), SYNTHETIC_ERRORS))
        least = MIN_SYNTHETIC_AGREEMENT
    if report.error > limit:
        return f"the error on {kind} is {report.error:.2f}, over the default limit of {limit:.2f}"
    if report.agreement is not None and report.agreement < least and report.error > HARMLESS_ERROR:
        return f"top-1 agreement on {kind} is {report.agreement:.1%}, under the default limit of {least:.0%}"
    return None
