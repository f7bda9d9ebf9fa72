"""The loss of a student against the original. Ranking predicts it, and distillation descends it.

For each part it is the weighted squared error as a share of the variation. For scores, most of it goes to the
Kullback-Leibler divergence of tempered probabilities instead, scaled to the same curvature.
"""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from scipy.special import log_expit, log_softmax

from ..arrays import Array, Feed, generator
from ..graph.core.net import Net, Node
from ..graph.layers.surroundings import Surroundings
from ..graph.ops.tape import Tape
from ..graph.units.groups import Structure
from ..quality.judge import Reference
from ..quality.parts import Part, describe_values, last_features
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


def _term(task: Task, part: Part, reference: Reference, weight: float, score_share: float) -> Term | None:
    """`reference` gives the scales. None if the part does not vary."""
    if not (variation := reference.variation(task, part)).any():
        return None
    scale = weight / float(variation.mean())
    if not part.link:
        return Term(part, scale)
    if part.hedged:
        score_share /= 2
    pairs = [(task.weights(part, values), read(part, values)) for values in reference]
    channels = pairs[0][1].shape[part.axis]
    cells = sum(float(np.broadcast_to(w, y.shape).sum(dtype=float)) for w, y in pairs) / channels
    heat = 1.0 if part.vocabulary else SETTINGS.temperature * float(variation.sum() / cells / channels) ** 0.5
    curvature = sum(float((w * (p := probabilities(part, y / heat)) * (1 - p)).sum()) for w, y in pairs) / cells
    return Term(part, (1 - score_share) * scale, score_share * scale * channels * heat**2 / max(curvature, 0.02), heat)


@dataclass(frozen=True)
class Loss:
    task: Task
    terms: dict[str, Term]

    @classmethod
    def of(cls, task: Task, reference: Reference, real: bool) -> Loss:
        share = SETTINGS.score_share if real else SETTINGS.synthetic_score_share
        if not real:  # which classes of a Softmax are rare on synthetic inputs says nothing of the real ones
            task = replace(task, shares={part: x for part, x in task.shares.items() if part.link == "Sigmoid"})
        return cls(task, {part.name: term for part in task.parts if (term := _term(task, part, reference, 1, share))})

    def including(self, weights: dict[str, float], structure: Structure, runner: Runner, samples: Samples) -> Loss:
        """With further terms for inner values."""
        if not (parts := describe_values(structure, [name for name in weights if name not in self.terms])):
            return self
        names = [part.name for part in (*self.task.parts, *parts)]
        reference = Reference(runner.engine, structure.net, names, runner.batches(samples[:16]))
        terms = {
            part.name: term for part in parts if (term := _term(self.task, part, reference, weights[part.name], 0))
        }
        return Loss(self.task, self.terms | terms)

    def weights(self, part: Part, values: Values) -> Array:
        return self.task.weights(part, values) * self.task.class_weights(part, values)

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
            g = (g - g.mean(part.axis, keepdims=True) if part.centred else g) * np.sqrt(self.weights(part, values))
            seeds[f"{name}/seed"] = g.reshape(np.shape(values[name]))
        return seeds

    def targets(self, values: Values, student: Net) -> Feed:
        """What `seed` reads, from the original's values."""
        feed = {}
        for name, term in self.terms.items():
            y, kept = read(term.part, values), student.resized.get(name)
            feed[f"{name}/target"] = y.compress(kept[1], kept[0]) if kept else y
            feed[f"{name}/weight"] = self.weights(term.part, values)
        return feed

    def seed(self, t: Tape, name: str) -> str:
        """Half the gradient of the loss at one part."""
        term, pair = self.terms[name], [t.reshaped(name, *t.shape[name] or [1]), f"{name}/target"]
        part, g = term.part, t.Sub(*pair)
        g = t.Mul(t.Sub(g, t.ReduceMean(g, axes=[part.axis])) if part.centred else g, term.squared)
        if part.link:
            link = partial(t.Softmax, axis=part.axis) if part.link == "Softmax" else t.Sigmoid
            p, q = (link(t.Mul(y, 1 / term.temperature)) for y in pair)
            g = t.Add(g, t.Mul(t.Sub(p, q), term.divergence / term.temperature))
        return t.reshaped(t.Mul(g, f"{name}/weight"), *t.shape[name])

    def mean(self, reference: Reference, net: Net) -> float:
        """Of one sample, without the inner values."""
        total = 0.0
        for old, new in zip(reference, reference.run(net)):
            for term in (term for term in self.terms.values() if term.part in self.task.parts):
                y, estimate = read(term.part, old), read(term.part, new)
                cells = term.squared * np.square(y - estimate, dtype=float)
                if term.divergence:
                    cells += (
                        2 * term.divergence * _divergence(term.part, y / term.temperature, estimate / term.temperature)
                    )
                broken = np.isfinite(old[term.part.name]) > np.isfinite(new[term.part.name])
                total += np.inf if broken.any() else float((cells * self.weights(term.part, old)).sum())
        return total / sum(reference.sizes)


def find_values_without_gradient(structure: Structure, runner: Runner, task: Task) -> dict[str, Node]:
    """The values that no gradient reaches, each with the node that stops it."""
    roots, names = [layer.output for layer in structure.layers.values() if layer.affine], [p.name for p in task.parts]
    return Backward(runner.engine, structure.net, names, roots).gaps(runner.example)


def find_hints(structure: Structure, task: Task) -> dict[str, float]:
    """Inner values to match in training, with their weights: residual sums, and features before the last pooling."""
    around = Surroundings(structure)
    sums = [around.sum_of(layer) for layer in structure.layers.values() if around.skip_of(layer)]
    kinds = (sums, SETTINGS.stream_weight), (last_features(structure, task.parts), SETTINGS.feature_weight)
    return {name: weight / len(names) for names, weight in kinds for name in names if weight}


def _divergence(part: Part, y: Array, estimate: Array) -> Array:
    if part.link == "Softmax":
        return np.exp(logs := log_softmax(y, part.axis)) * (logs - log_softmax(estimate, part.axis))
    on, off = (np.exp(log_expit(s * y)) * (log_expit(s * y) - log_expit(s * estimate)) for s in (1, -1))
    return on + off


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
