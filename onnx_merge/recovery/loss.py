"""The loss of a student against the original. Ranking predicts it, and distillation descends it.

It is a sum of terms (`loss_term.py`): one for each part of the outputs, and any for values inside the net.
"""

from dataclasses import dataclass, replace

import numpy as np

from ..arrays import Array, Feed, generator
from ..graph.core.net import Net, Node
from ..graph.ops.tape import Tape
from ..graph.units.groups import Structure
from ..quality.parts import Part, describe_values
from ..quality.reference import Reference
from ..quality.task import Task, Values, read
from ..runtime.gradient import Backward
from ..runtime.runner import Runner
from ..runtime.samples import Samples
from ..settings import SETTINGS, Effort
from .loss_term import LossTerm

INNER_SCALE_SAMPLES = 16  # give the scale of an inner value, which is large enough to show it in few samples


@dataclass(frozen=True)
class Loss:
    """The terms of the loss by the name of their value, and the task, which says how much each cell counts."""

    task: Task
    terms: dict[str, LossTerm]

    @classmethod
    def of(cls, task: Task, reference: Reference, real: bool) -> Loss:
        """Return the loss at the task's outputs, scaled to the original's on `real` or synthetic samples."""
        score_share = SETTINGS.score_share if real else SETTINGS.synthetic_score_share
        if not real:  # which classes of a Softmax are rare on synthetic inputs says nothing of the real ones
            sigmoid_shares = {part: shares for part, shares in task.shares.items() if part.link == "Sigmoid"}
            task = replace(task, shares=sigmoid_shares)
        terms = {}
        for part in task.parts:
            term = LossTerm.of(task, part, reference, weight=1, score_share=score_share)
            if term:
                terms[part.name] = term
        return cls(task, terms)

    def including(self, weights: dict[str, float], structure: Structure, runner: Runner, samples: Samples) -> Loss:
        """Return this loss with a further term for each inner value that `weights` names, and that has none yet."""
        parts = describe_values(structure, [name for name in weights if name not in self.terms])
        if not parts:
            return self
        names = [part.name for part in (*self.task.parts, *parts)]
        reference = Reference(runner.engine, structure.net, names, runner.batches(samples[:INNER_SCALE_SAMPLES]))
        terms = dict(self.terms)
        for part in parts:
            term = LossTerm.of(self.task, part, reference, weights[part.name], score_share=0)
            if term:
                terms[part.name] = term
        return Loss(self.task, terms)

    @property
    def value_names(self) -> list[str]:
        """The values of the original that the loss reads: those of its terms, and the outputs that weight them."""
        return list(dict.fromkeys([*self.terms, *(part.name for part in self.task.parts)]))

    def weights(self, part: Part, values: Values) -> Array:
        """Return how much each of a part's values counts, given the original's `values` on a batch."""
        return self.task.weights(part, values) * self.task.class_weights(part, values)

    def random_gradients(self, values: Values, rng: np.random.Generator) -> Feed:
        """Return a random gradient `g` at each term's value, named as `Backward` is fed it.

        The mean of `(g·δ)²` is the loss of a small change `δ`, so a backward pass from these samples the Fisher matrix.
        """
        seeds = {}
        for name, term in self.terms.items():
            g = term.random_gradient(read(term.part, values), rng) * np.sqrt(self.weights(term.part, values))
            seeds[f"{name}/seed"] = g.reshape(np.shape(values[name]))
        return seeds

    def targets(self, values: Values, student: Net) -> Feed:
        """Return the targets and weights that the nodes of `seed` read, from the original's `values` on a batch."""
        feed = {}
        for name, term in self.terms.items():
            target = read(term.part, values)
            if name in student.resized:
                axis, kept = student.resized[name]
                target = target.compress(kept, axis)
            feed[f"{name}/target"] = target
            feed[f"{name}/weight"] = self.weights(term.part, values)
        return feed

    def seed(self, tape: Tape, name: str) -> str:
        """Add nodes that compute half the gradient of the loss at the value `name`, and return the result's name."""
        shape = tape.shape[name]
        estimate = tape.reshaped(name, *(shape or [1]))  # a scalar becomes a vector, as its target has
        gradient = self.terms[name].write_gradient(tape, estimate, f"{name}/target", f"{name}/weight")
        return tape.reshaped(gradient, *shape)

    def mean(self, reference: Reference, net: Net) -> float:
        """Return the mean loss of `net` for a sample of `reference`, without the terms for inner values.

        It is infinite if the net gives NaN or infinity where the original does not.
        """
        output_terms = [term for term in self.terms.values() if term.part in self.task.parts]
        total = 0.0
        for original, student in zip(reference, reference.run(net)):
            for term in output_terms:
                part = term.part
                errors = term.errors(read(part, original), read(part, student))
                broken = np.isfinite(original[part.name]) & ~np.isfinite(student[part.name])
                total += np.inf if broken.any() else float((errors * self.weights(part, original)).sum())
        return total / sum(reference.sizes)


def find_values_without_gradient(structure: Structure, runner: Runner, task: Task) -> dict[str, Node]:
    """Return the values at which the backward pass stops short of a layer, each with the op that has no gradient."""
    layer_outputs = [layer.output for layer in structure.layers.values() if layer.affine]
    outputs = [part.name for part in task.parts]
    return Backward(runner.engine, structure.net, outputs, layer_outputs).values_without_gradient(runner.example)


@dataclass(frozen=True)
class Fitting:
    """What weights are fitted to, and how hard: the samples, the loss and the effort."""

    runner: Runner
    samples: Samples
    real: int  # how many samples the user gave
    loss: Loss
    effort: Effort
    seed: int

    @property
    def probes(self) -> int:
        """How many samples go through the backward pass that estimates the Fisher matrices."""
        return self.effort.probes(self.runner.cost, len(self.samples))

    def rng(self, purpose: str) -> np.random.Generator:
        """Return a new random generator that depends only on the seed and the `purpose`."""
        return generator(self.seed, purpose)
