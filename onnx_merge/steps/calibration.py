"""Provides the inputs of a run: some to fit on, and others to measure on."""

from dataclasses import dataclass, field

from ..data.samples import Samples
from ..errors import GateError
from ..graph.net import Net
from ..runtime.compare import Distance, Reference
from .job import Job
from . import synthesis

HELD_OUT = 1000
LOSSLESS_SAMPLES = 16


@dataclass
class Calibration:
    fitting: Samples
    held_out: Samples
    reference: Reference
    real: int
    synthetic: int = 0
    guesses: list[str] = field(default_factory=list)

    def distance(self, net: Net) -> Distance:
        return self.reference.distance(net)


def calibrate(job: Job, real: Samples | None, lossy: bool) -> Calibration:
    count = len(real) if real else job.options.samples or 10000
    if not lossy:
        count = min(count, LOSSLESS_SAMPLES)
    samples = real[:count] if real else synthesis.noise(job, count)
    held = min(HELD_OUT, max(count // 10, min(count // 4, 32), 1)) if lossy else count
    reference = Reference(job.engine, job.structure.net, job.taps, job.batches(samples[:held]))
    if lossy and not any(reference.variation.values()):
        raise GateError("outputs do not vary")
    return Calibration(samples[held:] or samples, samples[:held], reference, len(real or ()))
