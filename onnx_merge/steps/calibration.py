"""Provides the inputs of a run: some to fit on, and others to measure on."""

from dataclasses import dataclass, field
from math import prod
from weakref import WeakKeyDictionary

import numpy as np

from ..data.samples import Samples
from ..errors import GateError
from ..graph.net import Net
from ..runtime.compare import Distance, Reference
from . import budget
from .job import Job
from .synthesis import Synthesiser

MOST_HELD_OUT = 1000
HELD_OUT_BYTES = 2**29
LEAST_HELD_OUT = 128
LOSSLESS_SAMPLES = 8
PAPER_SAMPLES = 10_000


@dataclass
class Calibration:
    fitting: Samples
    held_out: Samples
    reference: Reference
    real: int  # how many of all the samples are the user's
    real_held_out: int
    guesses: list[str] = field(default_factory=list)
    _measured: WeakKeyDictionary[Net, Distance] = field(default_factory=WeakKeyDictionary)

    def distance(self, net: Net) -> Distance:
        """Of a net that is edited no more."""
        if net not in self._measured:
            self._measured[net] = self.reference.distance(net)
        return self._measured[net]


def calibrate(job: Job, real: Samples | None, lossy: bool) -> Calibration:
    if not lossy:
        return _for_lossless(job, real)
    data = _from_real(job, real) if real else _from_nothing(job)
    if not any(data.reference.variation.values()):
        remedy = "pass more inputs, and varied ones" if real else "pass real inputs with --data, or their --input-range"
        kind = "the held-out data" if real else "synthetic inputs"
        raise GateError(f"the model's outputs do not vary on {kind}, so no error can be measured; {remedy}")
    return data


def _reference(job: Job, samples: Samples) -> Reference:
    return Reference(job.engine, job.structure.net, job.taps, job.batches(samples))


def _most_held_out(job: Job) -> int:
    """The original's outputs on these are stored, and a language model's are large."""
    size = 4 * sum(prod(job.structure.seen.shape[tap.name]) for tap in job.taps)
    return int(np.clip(HELD_OUT_BYTES // max(size, 1), 8, MOST_HELD_OUT))


def _for_lossless(job: Job, real: Samples | None) -> Calibration:
    samples = real[: 8 * LOSSLESS_SAMPLES] if real else Synthesiser(job).white(LOSSLESS_SAMPLES)
    count = len(samples) if real else 0
    return Calibration(Samples([]), samples, _reference(job, samples), count, count)


def _from_nothing(job: Job) -> Calibration:
    options, maker = job.options, Synthesiser(job)
    maker.infer_levels()
    count = options.samples or budget.samples(job)
    held_out = maker.draw(
        int(np.clip(budget.samples(job) // 8, min(32, _most_held_out(job)), _most_held_out(job))),
        "checking",
        checking=True,
    )
    fitting = Samples([])
    if options.method == "auto":
        fitting = maker.draw(count, "fitting")
    elif options.method == "m-logit" or (options.method == "m-av" and options.cluster == "activation"):
        fitting = maker.white(options.samples or min(PAPER_SAMPLES, 2 * count))
    return Calibration(fitting, held_out, _reference(job, held_out), 0, 0, maker.guesses)


def _from_real(job: Job, real: Samples) -> Calibration:
    """`auto` tops few samples up with variations. Those of a held-out sample are held out too."""
    count, maker = len(real), Synthesiser(job)
    held = min(_most_held_out(job), max(count // 10, min(count // 4, 32)))
    held_out, fitting = real[:held], real[held:]
    affordable = budget.samples(job)
    if count < affordable and held < (least := min(LEAST_HELD_OUT, affordable // 8, _most_held_out(job))):
        held_out += maker.around(held_out or real, least - held, count, "checking")
    if job.options.method == "auto" and count < affordable:
        extra = affordable - count if count < 1000 else min(affordable - count, 2 * count)
        fitting += maker.around(fitting, extra, count, "fitting")
        fitting = fitting[job.rng("order").permutation(len(fitting))]
    return Calibration(fitting, held_out, _reference(job, held_out), count, held)
