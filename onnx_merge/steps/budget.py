"""Sizes the optional work of a run, so that it ends within 6 s and 8 forward passes over its data.

Times here come from a model of one ordinary machine. A clock would make the output vary between runs.
"""

import numpy as np

from ..arrays import Array
from .job import Job

SECONDS_PER_MAC = 1 / 3e10
SECONDS_PER_ELEMENT = 5e-10
SECONDS_PER_CALL = 3e-5  # of a node, where samples run one at a time
# Of a step of refinement, for each of these that it touches.
STEP_SECONDS_PER = {"node": 8e-5, "parameter": 7e-9, "mac": 1.3e-10, "element": 6e-9}

SPARE_SECONDS = 2.2  # what loading, ranking and refitting leave of the 6 s
SPARE_PER_SINGLE_RUN = 2.5e-4
MOST_SYNTHETIC = 20_000
MOST_STEERED = 128
MOST_PROBES = 512
PROBE_SECONDS = 0.03


def forward_seconds(job: Job) -> float:
    """Of the original, on one sample."""
    macs, calls = job.costs["macs"], 0 if job.stacks else len(job.structure.net.nodes)
    return macs(macs.full) * SECONDS_PER_MAC + sum(job.elements) * SECONDS_PER_ELEMENT + calls * SECONDS_PER_CALL


def samples(job: Job) -> int:
    """A second's worth for a small model, fewer for a tiny one, and half a minute's for a large one."""
    rate, params = 1 / forward_seconds(job), job.costs["params"]
    least = np.clip(6 * rate, np.clip(30 * rate, 32, 256), 1024)
    return int(max(least, min(rate, params(params.full) / 4, MOST_SYNTHETIC)))


def steered(count: int) -> int:
    """How many of `count` synthetic samples are steered towards a class."""
    return min(count // 4, MOST_STEERED)


def probes(job: Job, count: int) -> int:
    """How many of `count` samples the backward pass sees."""
    return int(np.clip(count / 12 + PROBE_SECONDS / forward_seconds(job), 1, MOST_PROBES))


def refining_seconds(job: Job, given: int, added: int, held: bool) -> float:
    """Each `given` sample leaves a pass over, or two if the activations are `held`. An `added` one costs two."""
    spare = (given * (1 + held) - 2 * added) * forward_seconds(job)
    if job.stacks and not job.inputs[0].is_free(0):  # the model's own passes take one sample at a time
        spare += given * SPARE_PER_SINGLE_RUN
    return max(SPARE_SECONDS + spare, SPARE_SECONDS / 2)


def step_seconds(job: Job, widths: Array, nodes: int) -> tuple[float, float]:
    """A step of refinement at these `widths`: its fixed time, and the time for each sample in it."""
    per, macs = STEP_SECONDS_PER, job.costs["macs"]
    elements = (macs(widths) / macs(macs.full)) ** 0.5 * sum(job.elements)
    fixed = per["node"] * nodes + per["parameter"] * job.costs["params"](widths)
    return fixed, per["mac"] * macs(widths) + per["element"] * elements
