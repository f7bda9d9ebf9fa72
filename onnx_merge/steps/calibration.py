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
from .levels import infer_levels
from .synthesis import Synthesiser

MOST_HELD_OUT = 1000
HELD_OUT_BYTES = 2**29
LEAST_HELD_OUT = 128
LEAST_SYNTHETIC_HELD_OUT = 24
ENOUGH_REAL = 300
# Variations of very few rows vary too little. They are joined by the inputs of a run without data: this share up to
# the first count, and none from the second.
GUESSED_SHARE, GUESSED_UNTIL = 0.45, (64, 256)
LOSSLESS_SAMPLES = 8
PAPER_SAMPLES = 10_000


@dataclass
class Calibration:
    fitting: Samples
    held_out: Samples
    reference: Reference
    real: int  # how many of all the samples are the user's
    real_held_out: int
    guesses: list[str] = field(default_factory=list)  # empty unless inputs were inferred from the model
    steered: bool = False  # whether the held-out samples are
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
    options, maker, affordable = job.options, Synthesiser(job), budget.samples(job)
    infer_levels(maker)
    count, most = options.samples or affordable, _most_held_out(job)
    held_out = maker.draw(min(max(affordable // 8, LEAST_SYNTHETIC_HELD_OUT), most), "checking", checking=True)
    steered = maker.steered(held_out, min(len(held_out), budget.MOST_STEERED), "checking")
    held_out, fitting = steered or held_out, Samples([])
    if options.method == "auto":
        fitting = _with_steered(job, maker, Samples([]), maker.draw(count, "fitting"))
    elif options.method == "m-logit" or (options.method == "m-av" and options.cluster == "activation"):
        fitting = maker.white(options.samples or min(PAPER_SAMPLES, 2 * count))
    return Calibration(fitting, held_out, _reference(job, held_out), 0, 0, maker.guesses, bool(steered))


def _from_real(job: Job, real: Samples) -> Calibration:
    """`auto` tops few samples up with variations. Those of a held-out sample are held out too."""
    count, maker, affordable = len(real), Synthesiser(job), budget.samples(job)
    held = min(_most_held_out(job), max(count // 10, min(count // 4, 32)))
    held_out, fitting, guesses = real[:held], real[held:], []
    if count < affordable and held < (least := min(LEAST_HELD_OUT, affordable // 8, _most_held_out(job))):
        held_out += maker.around(held_out or real, least - held, count, "checking")
    if job.options.method == "auto" and count < affordable:
        extra = affordable - count if count < 1000 else min(affordable - count, 2 * count)
        guessed = int(extra * np.interp(count, GUESSED_UNTIL, (GUESSED_SHARE, 0))) if maker.is_tabular else 0
        made = maker.around(fitting, extra - guessed, count, "fitting")
        if guessed:
            infer_levels(maker)
            made, guesses = made + maker.draw(guessed, "guessed"), maker.guesses
        fitting = _with_steered(job, maker, fitting, made)
    return Calibration(fitting, held_out, _reference(job, held_out), count, held, guesses)


def _with_steered(job: Job, maker: Synthesiser, real: Samples, made: Samples) -> Samples:
    """All the samples in random order. Unless the real ones are many, some of the others are steered."""
    count = budget.steered(len(made)) if len(real) < ENOUGH_REAL else 0
    if steered := maker.steered(made, count, "fitting"):
        made = steered + made[count:]
    elif not real:
        return made
    return (real + made)[job.rng("order").permutation(len(real) + len(made))]
