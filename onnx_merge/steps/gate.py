"""Refuses a model that is too far from the original."""

import numpy as np

from ..errors import GateError, ModelError
from ..graph.entry import table_size
from ..graph.net import Net
from ..report.model import Report
from .calibration import Calibration
from .job import Job

MAX_ERROR = 0.7
# On synthetic inputs the limit runs between these: the fewer classes they reach, the less of the model they test.
SYNTHETIC_ERRORS = (0.1, 0.33)
FULL_VARIETY = 0.75
MIN_AGREEMENT = 0.75
MIN_SYNTHETIC_AGREEMENT = 0.7  # noise often lies near a boundary between classes
MAX_STEERED_ERROR, MIN_STEERED_AGREEMENT = 0.28, 0.8  # steered inputs lie far from any such boundary
MIN_TOKEN_AGREEMENT = 0.55  # a language model's likeliest token is often one of several near ties
BOTTLENECK = 24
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


def check_lossy(job: Job, data: Calibration, report: Report) -> None:
    assert report.error is not None and report.inputs
    cause = report.objection = _objection(job, data, report)
    if (limit := job.options.max_error) is not None:
        cause = f"the error {report.error:.3g} is over --max-error {limit:g}" if report.error > limit else None
    if cause:
        more = "more real inputs" if report.inputs.real else "real inputs"
        raise GateError(
            f"{cause}, so nothing was written. Pass {more} with --data, choose a milder target, "
            "or accept the loss with --max-error"
        )


def _objection(job: Job, data: Calibration, report: Report) -> str | None:
    """Why the default gate refuses a result, if it does. `docs/gate.md` gives the evidence for the limits."""
    assert report.error is not None and report.inputs
    kind, limit, least = "held-out inputs", MAX_ERROR, MIN_AGREEMENT
    if not report.inputs.real:
        kind, limit, least = "synthetic inputs", _synthetic_limit(job, report), MIN_SYNTHETIC_AGREEMENT
    if data.steered:
        limit, least = min(limit, MAX_STEERED_ERROR), MIN_STEERED_AGREEMENT
    if any(tap.vocabulary for tap in job.taps):
        least = MIN_TOKEN_AGREEMENT
    if report.error > limit:
        return f"the error on {kind} is {report.error:.2f}, over the default limit of {limit:.2f}"
    if report.agreement is not None and report.agreement < least and report.error > HARMLESS_ERROR:
        return f"top-1 agreement on {kind} is {report.agreement:.1%}, under the default limit of {least:.0%}"
    return None


def _synthetic_limit(job: Job, report: Report) -> float:
    """Tighter for a classifier whose inputs' scale and correlations are guesses, which those of token ids are not."""
    if report.variety is None or job.classes is None or any(table_size(job.structure, x.name) for x in job.inputs):
        return SYNTHETIC_ERRORS[1]
    full = min(FULL_VARIETY, 0.85 * (1 - 1 / job.classes))
    limit = float(np.interp(report.variety, (0, full), SYNTHETIC_ERRORS))
    cut = [g.width_after for g in report.groups if g.kind == "neurons" and g.width_after < g.width - g.dead]
    # So few neurons pass on only the directions that the guessed inputs vary along, which the real ones may not.
    return limit / 2 if cut and min(cut) < min(2 * job.classes, BOTTLENECK) else limit
