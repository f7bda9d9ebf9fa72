"""Knowledge distillation: trains a student's layers to give the original's outputs, on varied inputs.

This module decides what is trained, on which loss and for how long. `training.py` takes the steps.
"""

from collections.abc import Sequence
from dataclasses import replace
from math import ceil

import numpy as np

from ..graph.core.aliases import alias
from ..graph.core.net import Net
from ..graph.layers.layer import Layer
from ..graph.layers.readers import borrowed_weights
from ..graph.layers.sharing import grouped
from ..graph.layers.surroundings import Surroundings
from ..graph.units.groups import Structure
from ..graph.units.student import Student
from ..quality.parts import last_features
from ..quality.reference import Reference
from ..quality.task import Task
from ..runtime.runner import Runner
from ..settings import SETTINGS, Effort
from .loss import Fitting, Loss
from .shards import Schedule
from .training import train

FLOAT_BYTES = 4  # training is in float32
TRAINED_MEMORY_SHARE = 0.5  # of the memory cap, for the trained weights; training holds about eight copies of them
LARGEST_TEACHER = 4  # times the memory cap, since the teacher runs whole; a larger model is not distilled
PASSES_PER_SAMPLE = 4  # training on a sample is about as much work as so many forward passes
BATCH_LIMITS = (8, 256)  # samples in a step: fewer give too noisy a gradient, and more leave too few steps
LEAST_SHARED_WORK = 1e8  # a step of no more work than this is not worth sharing out among threads
LEAST_THREAD_SAMPLES = 4  # of a step for each thread, since smaller batches run less efficiently
MOST_THREADS = 8  # that take shards, each of which holds a gradient of its own
MOST_REUSE = 16  # times that one shard is trained on, so that the student still sees fresh variations


def distil(
    fitting: Fitting, structure: Structure, student: Student, checks: Sequence[Reference], work: float, cost: float
) -> Net:
    """Return the student's net after training, or as it is if training is not affordable or does not help.

    `work` is the amount to spend and `cost` that of the student's forward pass, both as `Effort` counts them.
    `checks` are sets of held-out samples; a trained state is taken only if it gains on each.
    """
    net = student.net
    layers, sizes = _trained_layers(structure, student)
    schedule = plan_schedule(work, fitting.runner, PASSES_PER_SAMPLE * cost, Effort.update(sizes))
    teacher_bytes = sum(weight.nbytes for weight in structure.net.stored.values())
    if schedule.steps < SETTINGS.least_steps or not layers or teacher_bytes > LARGEST_TEACHER * SETTINGS.memory:
        return net
    fitting = replace(fitting, loss=_training_loss(fitting, structure, student))
    return train(fitting, structure, _teachers(fitting.loss, structure, student), net, layers, checks, schedule)


def _teachers(loss: Loss, structure: Structure, student: Student) -> dict[Net, list[str]]:
    """Return the nets that give the targets, each with the names of its values.

    On a smaller picture, the inner values are those of the original on that picture. The outputs are always its own.
    """
    shrunk = student.shrunk - {part.name for part in loss.task.parts}
    teachers = {structure.net: [name for name in loss.value_names if name not in shrunk]}
    inner = [name for name in loss.value_names if name in shrunk]
    if student.teacher and inner:
        teachers[student.teacher] = inner
    return teachers


def _trained_layers(structure: Structure, student: Student) -> tuple[list[Layer], list[int]]:
    """Return the layers to train, and the size of each distinct weight of theirs.

    Of a net that is too large for the memory cap, these are only the last layers.
    """
    net = student.net
    layers = _trainable_layers(structure, student)
    uses_by_weight = grouped((alias(net, layer.weight_name(net)).root, layer) for layer in layers)
    weights = [net.constant(uses[0].weight_name(net)) for uses in uses_by_weight]
    sizes = [weight.size for weight in weights if weight]
    bytes_from_the_end = FLOAT_BYTES * np.cumsum(sizes[::-1])
    skipped = int(np.count_nonzero(bytes_from_the_end > TRAINED_MEMORY_SHARE * SETTINGS.memory))
    return [layer for uses in uses_by_weight[skipped:] for layer in uses], sizes[skipped:]


def _trainable_layers(structure: Structure, student: Student) -> list[Layer]:
    """Return the layers that the outputs depend on, less those whose weight an edit would have to copy."""
    net = student.net
    borrowed = borrowed_weights(structure)
    layers = []
    for node in net.upstream(net.outputs):
        layer = student.layers.get(node.key)
        if layer is None or not layer.affine:
            continue
        copied_already = layer.weight_name(net) in net.origin
        if layer.key not in borrowed or copied_already:
            layers.append(layer)
    return layers


def plan_schedule(work: float, runner: Runner, sample_work: float, update_work: float) -> Schedule:
    """Divide `work` into steps, given that of training on one sample and that of updating the weights once.

    A step has enough samples to outweigh the update. It has a shard for each thread, or more if those would not fit
    in memory.
    """
    batch = int(np.clip(update_work / sample_work, *BATCH_LIMITS))
    threads = 1
    if batch * sample_work > LEAST_SHARED_WORK:
        threads = min(runner.engine.threads, batch // LEAST_THREAD_SAMPLES, MOST_THREADS)
    shards = threads * ceil(batch / (threads * runner.backward_size))
    size = ceil(batch / shards)
    reuse = int(np.clip(runner.cost / sample_work, 1, MOST_REUSE))
    teacher_work = runner.cost / reuse
    step_work = update_work + size * shards * (sample_work + teacher_work)
    return Schedule(int(work / step_work), size, shards, reuse)


def _training_loss(fitting: Fitting, structure: Structure, student: Student) -> Loss:
    """Return the loss with terms for inner values, less any for values that the student no longer has.

    Those terms leave the scale free. A least-squares fit varies less than its target, which would shrink the outputs.
    """
    inner_values = _inner_values(structure, fitting.loss.task)
    loss = fitting.loss.including(inner_values, structure, fitting.runner, fitting.samples)
    terms = {name: replace(term, any_scale=True) for name, term in loss.terms.items()} | fitting.loss.terms
    return replace(loss, terms={name: term for name, term in terms.items() if name not in student.changed})


def _inner_values(structure: Structure, task: Task) -> dict[str, float]:
    """Return the inner values to match, with their weights: residual sums, and features before the last pooling."""
    surroundings = Surroundings(structure)
    sums = [surroundings.sum_of(layer) for layer in structure.layers.values() if surroundings.skip_of(layer)]
    features = last_features(structure, task.parts)
    weights: dict[str, float] = {}
    if SETTINGS.stream_weight:
        weights |= {name: SETTINGS.stream_weight / len(sums) for name in sums}
    if SETTINGS.feature_weight:
        weights |= {name: SETTINGS.feature_weight / len(features) for name in features}
    return weights
