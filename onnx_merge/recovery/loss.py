"""The loss of a student against the original. Ranking predicts it, and distillation descends it.

For each part it is the weighted squared error as a share of the variation. For scores, most of it goes to the
Kullback-Leibler divergence of tempered probabilities instead, scaled to the same curvature.
"""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from scipy.special import log_expit, log_softmax

from ..arrays import Array, Feed, generator
from ..graph.groups import Structure
from ..graph.net import Net
from ..graph.tape import Tape
from ..quality.judge import Reference
from ..quality.parts import Part, describe_part, last_features
from ..quality.task import Task, Values, probabilities, read
from ..runtime.gradient import Backward
from ..runtime.runner import Runner
from ..runtime.samples import Samples
from ..settings import SETTINGS, Effort


@dataclass(frozen=True)
class Term:
    part: Part
    squared: float  # the factor of the squared error
    divergence: float = 0.0  # and of the divergence
    temperature: float = 1.0


class Loss:
    def __init__(self, task: Task, reference: Reference, hints: dict[Part, float], score_share: float) -> None:
        """`hints` are inner values to match too, each with its weight. `reference` gives the scales."""
        self.task, self.terms = task, {}
        for part in (*task.parts, *hints):
            if not (variation := reference.variation(task, part)).any():
                continue
            scale = hints.get(part, 1.0) / float(variation.mean())
            self.terms[part.name] = Term(part, scale)
            if part.link:
                pairs = [(task.weights(part, values), read(part, values)) for values in reference]
                mass = sum(float(w.sum()) * y.shape[part.axis] for w, y in pairs)
                heat = 1.0 if part.vocabulary else SETTINGS.temperature * float(variation.sum() / mass) ** 0.5
                curvature = sum(float((w * (p := probabilities(part, y / heat)) * (1 - p)).sum()) for w, y in pairs)
                curvature = max(curvature, 0.02 * mass / pairs[0][1].shape[part.axis]) / heat**2
                self.terms[part.name] = Term(
                    part, (1 - score_share) * scale, score_share * scale * mass / curvature, heat
                )

    def directions(self, values: Values, rng: np.random.Generator) -> Feed:
        """Random seeds `g` for which the mean of `(g·δ)²` is the loss of a small change `δ`: samples of the Fisher."""
        seeds = {}
        for name, term in self.terms.items():
            part, y = term.part, read(term.part, values)
            g = term.squared**0.5 * rng.standard_normal(y.shape, np.float32)
            if term.divergence:
                p = probabilities(part, y / term.temperature)
                tilted = np.sqrt(p if part.link == "Softmax" else p * (1 - p)) * rng.standard_normal(
                    y.shape, np.float32
                )
                tilted -= p * tilted.sum(part.axis, keepdims=True) * (part.link == "Softmax")
                g += term.divergence**0.5 / term.temperature * tilted
            g = (g - g.mean(part.axis, keepdims=True) if part.centred else g) * np.sqrt(self.task.weights(part, values))
            seeds[f"{name}/seed"] = g.reshape(np.shape(values[name]))
        return seeds

    def targets(self, values: Values, student: Net) -> Feed:
        """What `seed` reads, from the original's values."""
        feed = {}
        for name, term in self.terms.items():
            y, kept = read(term.part, values), student.resized.get(name)
            feed[f"{name}/target"] = y.compress(kept[1], kept[0]) if kept else y
            feed[f"{name}/weight"] = self.task.weights(term.part, values)
        return feed

    def seed(self, t: Tape, name: str) -> str:
        """Half the gradient of the loss at one part."""
        term, pair = self.terms[name], [t.reshaped(name, *t.shape[name] or [1]), f"{name}/target"]
        part, g = term.part, t.Sub(*pair)
        g = t.Mul(t.Sub(g, t.ReduceMean(g, axes=[part.axis])) if part.centred else g, term.squared)
        if part.link:
            axis = {"axis": part.axis} if part.link == "Softmax" else {}
            p, q = (t.add(part.link, t.Mul(y, 1 / term.temperature), **axis) for y in pair)
            g = t.Add(g, t.Mul(t.Sub(p, q), term.divergence / term.temperature))
        return t.reshaped(t.Mul(g, f"{name}/weight"), *t.shape[name])

    def total(self, pairs: Iterable[tuple[Values, Values]]) -> float:
        """Over batches of the original's values and the student's, without the hints."""
        total = 0.0
        for old, new in pairs:
            for term in (term for term in self.terms.values() if term.part in self.task.parts):
                y, estimate = read(term.part, old), read(term.part, new)
                cells = term.squared * np.square(y - estimate, dtype=float)
                if term.divergence:
                    cells += (
                        2 * term.divergence * _divergence(term.part, y / term.temperature, estimate / term.temperature)
                    )
                broken = np.isfinite(old[term.part.name]) > np.isfinite(new[term.part.name])
                total += np.inf if broken.any() else float((cells * self.task.weights(term.part, old)).sum())
        return total


def find_hints(structure: Structure, runner: Runner, task: Task, remarks: list[str]) -> dict[Part, float]:
    """The inner values to match: the features before the last pooling, and whatever no gradient reaches."""
    net, names = structure.net, [part.name for part in task.parts]
    roots = [layer.output for layer in structure.layers.values() if layer.affine]
    gaps = Backward(runner.engine, net, names, roots).gaps(runner.example)
    for op in sorted({node.op for node in gaps.values()}):
        remarks.append(f"{op} has no gradient, so the layers before it are fitted to the original's values there")
    weights = dict.fromkeys(
        last_features(structure, task.parts) * (SETTINGS.feature_weight > 0), SETTINGS.feature_weight
    )
    import os
    if s := float(os.environ.get("SUMS", 0)):
        from ..graph.surroundings import Surroundings
        around = Surroundings(structure)
        sums = [around.sum_of(x) for x in structure.layers.values() if around.skip_of(x)]
        weights = dict.fromkeys(sums, s / max(len(sums), 1)) | weights
    weights |= dict.fromkeys(gaps, 1 / max(len(gaps), 1))
    return {describe_part(structure, n): w for n, w in weights.items() if n not in names and n in net.producer}


def _divergence(part: Part, y: Array, estimate: Array) -> Array:
    if part.link == "Softmax":
        return np.exp(logs := log_softmax(y, part.axis)) * (logs - log_softmax(estimate, part.axis))
    return sum(np.exp(log_expit(s * y)) * (log_expit(s * y) - log_expit(s * estimate)) for s in (1, -1))


@dataclass(frozen=True)
class Fitting:
    """What weights are fitted to, and how hard."""

    runner: Runner
    samples: Samples
    real: int  # how many samples the user gave
    loss: Loss
    effort: Effort
    seed: int

    @property
    def probes(self) -> int:
        return self.effort.probes(self.runner.cost, len(self.samples))

    def rng(self, purpose: str) -> np.random.Generator:
        return generator(self.seed, purpose)
