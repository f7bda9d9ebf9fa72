"""Refuses a model that is too far from the original."""

import numpy as np

from ..errors import GateError, ModelError
from ..graph.net import Net
from ..runtime.compare import Distance
from .calibration import Calibration
from .job import Job

MAX_ERROR = 0.7
MIN_AGREEMENT = 0.75


def check_exact(job: Job, data: Calibration, net: Net) -> None:
    """Lossless reduction may differ from the original by rounding alone."""
    half = np.float16 in job.structure.seen.dtype.values()
    distance = data.reference.distance(net, relative_to_size=True)
    if distance.error > (2e-2 if half else 1e-3):
        raise ModelError(
            f"deleting dead units moved the outputs by {distance.error:.2g} of their size, which is more than rounding "
            "should, so nothing was written; --keep leaves a group alone"
        )


def check_lossy(job: Job, data: Calibration, distance: Distance) -> None:
    limit = job.options.max_error
    if limit is not None:
        if distance.error > limit:
            raise GateError(f"the error {distance.error:.3g} is over --max-error {limit:g}; {_remedy(data)}")
        return
    if distance.error > MAX_ERROR or (distance.agreement or 1) < MIN_AGREEMENT:
        raise GateError(f"error {distance.error:.3g}; {_remedy(data)}")


def _remedy(data: Calibration) -> str:
    more = "pass more real inputs with --data" if data.real else "pass real inputs with --data"
    return f"nothing was written. To go on, {more}, choose a milder target, or accept more with --max-error"
