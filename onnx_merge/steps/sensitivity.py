"""Measures how much a change at each layer's output moves the model's outputs, with one backward pass for all."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from math import prod
from typing import Any

import numpy as np
from scipy import linalg

from ..arrays import Array, Lazy, Shelf
from ..data.samples import Batch, Samples
from ..data.tokens import real_tokens
from ..graph.layers import Layer
from ..graph.net import Net
from ..graph.taps import Tap
from ..methods import windows
from ..methods.objective import Objective
from ..runtime.backward import Backward
from ..runtime.compare import Reference, tap_mask
from ..runtime.stages import Stages
from .job import Job
from .rows import Emphasis, draw, token_weights

PROBE_BYTES = 2**27  # all the values of one batch
GRADIENT_ROWS = 4096
DAMPING = 0.1
CLASS_SHARE = 0.9
SYNTHETIC_CLASS_SHARE = 0.3  # the classes that compete on noise are not those that compete in use
LONG_SEQUENCE = 48  # real tokens


def objectives(reference: Reference, real: bool) -> dict[Tap, Objective]:
    """One for each output that varies."""
    share = CLASS_SHARE if real else SYNTHETIC_CLASS_SHARE
    variation = {tap: reference.variation[tap.name] / reference.samples for tap in reference.taps}
    return {
        tap: Objective(size, -1, -1, share, 1.0) if tap.vocabulary else Objective(size, tap.centred, tap.classes, share)
        for tap, size in variation.items()
        if size
    }


def probe_size(job: Job) -> int:
    """How many samples the backward pass takes at once."""
    return max(1, PROBE_BYTES // (4 * sum(job.elements))) if job.stacks else 1


def probe_batches(job: Job, samples: Samples) -> list[Batch]:
    return job.batches(samples, probe_size(job), trim=True)


def tokens_to_weigh(job: Job, samples: Samples) -> float:
    """The mean length of long sequences, such as an image's patches, that the model pools into one answer; else 0.

    A few of their tokens decide the answer, and it takes a backward pass over every sample to find which.
    """
    shape, layers = job.structure.seen.shape, job.structure.layers.values()
    lengths = [prod(shape[x.output]) // x.units for x in layers if x.affine and not x.kernel.window.size]
    length: float = max(lengths, default=0)
    if real_tokens(job.feeds[0]) is not None:
        masks = [real_tokens(batch.read()) for batch in samples[:64].batches(1)]
        length = sum(float(mask.sum(1).mean()) for mask in masks if mask is not None) / max(len(masks), 1)
    return length * (length >= LONG_SEQUENCE and all(len(shape[tap.name]) <= 2 for tap in job.taps))


def gradients(
    job: Job, net: Net, goals: Mapping[Tap, Objective], batches: Sequence[Batch], rng: np.random.Generator
) -> Iterator[tuple[int, Layer, Array, Mapping[str, Any]]]:
    """Batch number, layer, the gradient at its output of a random projection of the outputs, and the batch's values."""
    layers = {layer.output: layer for layer in job.structure.layers.values() if layer.affine}
    names = [tap.name for tap in goals]
    backward = Backward(job.engine, job.structure, net, layers, names)
    wanted = [*backward.reads, *names, *layers, *(layer.input for layer in layers.values())]
    forward = Stages(job.engine, net, batches, [], optimise=False).fetch(wanted)
    sizes = np.array([np.prod(job.structure.seen.shape[tap.name]) for tap in goals]) ** 0.5
    for number, values in zip(job.track("Measuring sensitivity", range(len(batches))), forward):
        seeds = {}
        for (tap, goal), share in zip(goals.items(), sizes / sizes.sum()):
            y = np.nan_to_num(values[tap.name].astype(np.float32), posinf=0, neginf=0)
            mask = tap_mask(tap, y, values)
            seeds[tap.name] = goal.direction(y, rng) * np.float32(share**0.5) * (1 if mask is None else mask)
        for name, g in backward.run(values, seeds):
            yield number, layers[name], g if np.isfinite(g.sum()) else np.nan_to_num(g, posinf=0, neginf=0), values


@dataclass
class Sensitivity:
    """Of one layer: sampled rows of the gradient at its output, scaled so that `Σ gᵀg` is one sample's."""

    rows: list[Lazy] = field(default_factory=list)
    first: float = 0.0  # Σ‖g‖² at the first token of each sample
    others: float = 0.0  # at an average other token
    sizes: list[Array] = field(default_factory=list)  # ‖g‖ of every row, as a share of its batch's mean

    @property
    def emphasis(self) -> Emphasis:
        """A classifier's last block needs little else than the first token."""
        ratio = self.first / (self.others + 1e-3 * self.first) if self.first else 1.0
        return Emphasis(min(ratio, 200.0) if ratio > 2 else 1.0, self.sizes)

    def weigh(self, matrix: Array) -> Array:
        """`matrix` `[out, ...]` transformed so that its squared norm is the effect on the model's outputs."""
        if not self.rows:
            return matrix * 0
        g = np.concatenate([part.read() for part in self.rows])
        flat = matrix.reshape(len(matrix), -1)
        scale = float(np.abs(g).max()) or 1.0
        g = g / np.float32(scale)
        energy = np.einsum("ij,ij->j", g, g)
        damping = min(1.0, DAMPING + 0.25 * g.shape[1] / len(g))
        diagonal = damping * (energy + energy.mean()) / 2 + 1e-12
        if g.shape[1] > 2048:
            return (flat * (scale * np.sqrt((1 - damping) * energy + diagonal))[:, None]).reshape(matrix.shape)
        root = linalg.cholesky((1 - damping) * (g.T @ g) + np.diag(diagonal), check_finite=False)
        return (root.astype(np.float32) @ flat * np.float64(scale)).reshape(matrix.shape)


def measure(
    job: Job, net: Net, goals: Mapping[Tap, Objective], batches: Sequence[Batch], consumers: set[Layer], by_row: bool
) -> dict[Layer, Sensitivity]:
    """With `by_row`, the size of every row's gradient is kept."""
    found = {layer: Sensitivity() for layer in job.structure.layers.values()}
    samples, rng, shelf = sum(batch.size for batch in batches), job.rng("sensitivity"), Shelf(2**27)
    for number, layer, g, values in gradients(job, net, goals, batches, rng):
        size, effect, real = batches[number].size, found[layer], token_weights(layer, g, values)
        axis = layer.kernel.out_axis
        energy = np.square(g).sum(axis, dtype=float).ravel() * real
        if not layer.kernel.window.size and len(real) > size and len(real) % size == 0:
            effect.first += (first := energy[:: len(real) // size].sum())
            effect.others += (energy.sum() - first) * size / max(real.sum() - size, 1)
        if by_row and prod(job.structure.seen.shape[layer.output]) > layer.units:
            norms = np.sqrt(energy) + 1e-30
            effect.sizes.append((norms * (real.sum() / norms.sum()) + 1e-3).astype(np.float32))
        if layer in consumers and energy.any():
            chosen, chance = draw(energy, max(2, min(GRADIENT_ROWS, 2**23 // layer.units) * size / samples), rng)
            scale = ((chance * samples) ** -0.5).astype(np.float32)
            effect.rows += [shelf.keep(windows.rows(g, axis, chosen) * scale[:, None])] if len(chosen) else []
    return found
