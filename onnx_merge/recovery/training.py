"""The training loop of distillation: Adam in rounds, with a check of the held-out loss after each."""

from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from itertools import islice

import numpy as np

from ..arrays import Array, Feed
from ..graph.core.net import Net
from ..graph.layers.layer import Layer, WeightOverflow
from ..graph.units.groups import Structure
from ..methods.adam import Adam, Mapper
from ..progress import announce
from ..quality.reference import Reference
from ..runtime.gradient import Backward
from ..settings import SETTINGS
from .loss import Fitting, Loss
from .shards import Schedule, endless_shards
from .weights import Weights

STEP_SIZE_SAMPLES = 16  # at least so many show each unit's deviation, which sets its step size
WARM_UP_SPEED = 10  # the rate rises over about one in so many of the steps, while Adam's moments are still noisy
LEAST_PROGRESS = 0.995  # a round that leaves more of the held-out loss than this has stalled
DIVERGED = 1.25  # a held-out loss of so many times the best shows that the steps are too long for this net,
RATE_CUT = 3  # and training goes on from the best state with the rate divided by this


def train(
    fitting: Fitting,
    structure: Structure,
    teachers: Mapping[Net, Sequence[str]],
    student: Net,
    layers: Sequence[Layer],
    checks: Sequence[Reference],
    schedule: Schedule,
) -> Net:
    """Train some `layers` of the `student` to give the `teachers`' values, and return the state of least held-out loss.

    A state must gain on each of the `checks`. If none does, the result is the `student` as it came.
    """
    start_losses = _held_out_losses(fitting.loss, checks, student)
    if not (np.isfinite(start_losses) & (start_losses > 0)).all():
        return student

    runner = fitting.runner
    batches = runner.batches(fitting.samples[: max(STEP_SIZE_SAMPLES, schedule.size)], runner.backward_size)
    weights = Weights(runner.engine, student, layers, batches, structure.ties)

    # Each worker runs shards of its own, with its share of onnxruntime's threads.
    workers = min(runner.engine.threads, schedule.shards)
    engine = replace(runner.engine, threads=runner.engine.threads // workers)
    fitting = replace(fitting, runner=replace(runner, engine=engine))
    with ThreadPoolExecutor(workers) as pool:
        apply: Mapper = pool.map if workers > 1 else map
        trainer = _Trainer(fitting, weights, schedule, checks, start_losses, workers, apply)
        return trainer.run(student, endless_shards(fitting, teachers, student, schedule, apply))


def _held_out_losses(loss: Loss, checks: Sequence[Reference], net: Net) -> Array:
    return np.array([loss.mean(check, net) for check in checks])


class _Trainer:
    """One run of training. It judges a state by its ratio: its held-out loss over the untrained student's."""

    def __init__(
        self,
        fitting: Fitting,
        weights: Weights,
        schedule: Schedule,
        checks: Sequence[Reference],
        start_losses: Array,
        workers: int,
        apply: Mapper,
    ) -> None:
        """`start_losses` are the untrained student's on the `checks`. `apply` maps over so many `workers`."""
        self._loss = fitting.loss
        self._weights = weights
        self._schedule = schedule
        self._checks = checks
        self._start_losses = start_losses
        self._apply = apply
        self._adam = Adam(weights.vector, weights.sizes)
        self._backward = Backward(
            fitting.runner.engine, weights.net, list(self._loss.terms), list(weights.views), self._loss.seed
        )
        self._gradients = np.empty((workers, len(weights.vector)), np.float32)

        noise = min(start_losses[0], SETTINGS.far_loss) * schedule.size * schedule.shards / len(weights.vector)
        self._rate = min(SETTINGS.most_rate, SETTINGS.rate * noise**0.5)

    def run(self, student: Net, shards: Iterator[Feed]) -> Net:
        """Train until the schedule ends or half its rounds stall, and return the best state."""
        total_steps = self._schedule.steps
        best_net = student
        start_vector = self._weights.vector.copy()
        best_vector = start_vector.copy()
        best_ratio = 1.0
        last_ratio = 1.0
        stalls = 0
        for steps in np.array_split(np.arange(total_steps), SETTINGS.rounds):
            error = (best_ratio * self._start_losses[0]) ** 0.5
            for step in steps.tolist():
                announce(f"Distilling (held-out error {error:.3f})", step, total_steps)
                self._take_step(step, shards)

            # A ratio may be NaN, which must count as a failure: hence each `not`.
            candidate, ratio = self._evaluate()
            if ratio < LEAST_PROGRESS * best_ratio:
                stalls = 0
            elif not ratio < LEAST_PROGRESS * last_ratio:
                stalls += 1
            last_ratio = ratio

            if candidate is not None and ratio < best_ratio:
                best_net = candidate
                best_ratio = ratio
                best_vector[:] = self._weights.vector
            elif not ratio < DIVERGED * best_ratio:
                self._restart_more_slowly(best_vector)
            if stalls == SETTINGS.rounds // 2:
                break

        # Few steps leave more noise in the weights than they gain. Halfway back, that noise costs a quarter as much.
        self._weights.vector += start_vector
        self._weights.vector /= 2
        halfway, ratio = self._evaluate()
        return halfway if halfway is not None and ratio < best_ratio else best_net

    def _take_step(self, step: int, shards: Iterator[Feed]) -> None:
        """Descend the gradient of the next shards, at a rate that warms up and then falls to zero."""
        batch = list(islice(shards, self._schedule.shards))
        workers = len(self._gradients)
        shards_by_worker = [batch[worker::workers] for worker in range(workers)]
        gradients = self._apply(partial(self._weights.gradient, self._backward), shards_by_worker, self._gradients)

        warm_up = WARM_UP_SPEED * (step + 1) / self._schedule.steps
        decay = 1 - step / self._schedule.steps
        self._adam.step(list(gradients), self._rate * min(warm_up, decay), self._apply)

    def _evaluate(self) -> tuple[Net | None, float]:
        """Return the present net and its worst ratio on any check; None and infinity if its weights overflow."""
        try:
            net = self._weights.result()
            losses = _held_out_losses(self._loss, self._checks, net)
        except WeightOverflow:
            return None, np.inf
        return net, float((losses / self._start_losses).max())

    def _restart_more_slowly(self, vector: Array) -> None:
        self._weights.vector[:] = vector
        self._rate /= RATE_CUT
        self._adam = Adam(self._weights.vector, self._weights.sizes)
