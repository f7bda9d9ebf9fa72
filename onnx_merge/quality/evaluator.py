"""All the judges of a run, and their verdict."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from ..arrays import Array
from ..data.calibration import Calibration, Probes
from ..errors import GateError
from ..graph.core.net import Net
from ..graph.units.student import Student
from ..options import Options
from ..progress import announce
from ..runtime.runner import Runner
from ..runtime.samples import Samples
from ..settings import SETTINGS
from . import gate
from .classes import ClassJudge, Shortfall
from .detections import Detections, suppressions
from .identify import identify
from .judge import Distance, Judge, Reference
from .parts import Part
from .score import LUCK, Drop, Estimated, Scorer
from .second_stage import SecondStage, judge_second_stage
from .task import Task


@dataclass(frozen=True)
class Verdict:
    distance: Distance  # on the real samples or, without any, on the worst synthetic family
    real: bool
    variety: float | None
    objection: gate.Objection | None  # of the default gate
    score: Drop | None
    refusal: gate.Objection | None  # by the user's limits or, without any, the default gate
    weakest: Shortfall | None = None  # the output or class that loses most
    single: bool = False  # whether that is over the default limit


@dataclass(frozen=True)
class ValidationResult:
    """From the validation samples."""

    excess: float  # the loss as a multiple of the user's limit, or of the tighter of two
    drop: float | None
    error: float | None


class Evaluator:
    """`validation`, `guide` and `checks` serve choices. The verdict is on samples that nothing else has seen."""

    def __init__(
        self,
        runner: Runner,
        net: Net,
        parts: list[Part],
        data: Calibration,
        options: Options,
        scorer: Scorer | None,
        shares: Mapping[Part, Array] | None = None,
        second_stage: SecondStage | None = None,
    ) -> None:
        """`net` is the original. `shares` are those of the classes, where they have been counted."""
        self.data = data
        self.task = Task("regression", parts)
        self._runner, self._net = runner, net
        self._real = bool(data.test)
        self._options = options
        self._scorer = scorer
        self._second_stage = second_stage
        if data.validation:  # the run is lossy
            outputs = self._reference(data.validation)
            self.task = identify(parts, outputs, data.tabular, options.task, shares)
            self.validation = Judge(outputs, self.task)
            self.guide = self._reference(data.validation + data.guide.samples) if data.guide else outputs
            self.checks = [*map(self._reference, data.checks)] or [self.guide]
        self._judges = [self._judge(samples) for samples in (data.test, *data.families) if samples]
        self.judge = self._judges[0]
        if data.validation and not self.judge.variation:
            kind = "the held-out data" if self._real else "synthetic inputs"
            remedy = "more inputs, and varied ones" if self._real else "real inputs with --data, or their --input-range"
            raise GateError(f"the model's outputs do not vary on {kind}, so no error can be measured; pass {remedy}")
        if options.max_drop and not scorer:
            self._scorer = Estimated(self.validation, self.judge, self.distance)

    def validate(self, net: Net) -> ValidationResult:
        most_drop, most_error = self._options.max_drop, self._options.max_error
        drop, error, excess = None, None, 0.0
        if self._scorer and most_drop:
            drop, bound = self._scorer.validate(net)
            excess = bound / most_drop
        if limit := self._single_limit():
            shortfalls = gate.column_shortfalls(self.validation.distance(net)) if self.task.columns else []
            shortfalls += self._guiding_classes.shortfalls(net)
            excess = max(excess, LUCK * gate.single_excess(shortfalls, limit))
        if most_error is not None and math.isfinite(most_error):
            error = self.validation.distance(net).error
            excess = max(excess, gate.error_excess(error, most_error))
        return ValidationResult(math.inf if math.isnan(excess) else excess, drop, error)

    def choose(self, candidates: Iterable[Student]) -> tuple[Student, Verdict]:
        """The first of the `candidates` that is not refused, or else the last. They come the most compressed first.

        Each try against `--max-drop` is another chance for a bad model to pass by luck. So there they are tried from
        the last, until one is refused: a bad one then passes only if the mildest bad one does. Statisticians call
        this fixed-sequence testing.
        """
        announce("Validating")
        if not self._options.max_drop or self._options.score:
            for candidate in candidates:
                verdict = self.verdict(candidate.final)
                if not verdict.refusal:
                    break
            return candidate, verdict
        *bolder, chosen = candidates
        verdict = self.verdict(chosen.final)
        while bolder and not verdict.refusal:
            next_verdict = self.verdict(bolder[-1].final)
            if next_verdict.refusal:
                break
            chosen, verdict = bolder.pop(), next_verdict
        return chosen, verdict

    def verdict(self, net: Net) -> Verdict:
        found = [self.distance(net), *(judge.distance(net) for judge in self._judges[1:])]
        real, synthetic = (found[0], found[1:]) if self._real else (None, found)
        distance = real or max(found, key=lambda distance: distance.error)
        if real:
            shortfalls = gate.column_shortfalls(real) + self._classes.shortfalls(net)
            single = gate.single_objection(shortfalls, SETTINGS.most_single_drop)
        else:
            shortfalls = [found for family in synthetic for found in gate.column_shortfalls(family)]
            shortfalls += [found for judge in self._judges for found in ClassJudge(judge, False).shortfalls(net)]
            single = gate.single_objection(shortfalls, SETTINGS.most_unsure_drop, " on synthetic inputs")
        objection = gate.objection(self.task, real, synthetic, self.data.echoed) or single
        if objection and single:
            objection = replace(objection, excess=max(objection.excess, single.excess))
        score = self._scorer.verdict(net) if self._scorer else None
        refused = refusal(self._options, distance, score, objection)
        if not refused and (limit := self._single_limit()):
            refused = gate.single_objection(shortfalls, limit)
        weakest = max(shortfalls, key=lambda shortfall: shortfall.lost, default=None)
        return Verdict(distance, self._real, self.judge.variety, objection, score, refused, weakest, bool(single))

    def distance(self, net: Net) -> Distance:
        """On the verdict's samples. Where the model picks its own detections, those count, and not its cells."""
        distance = self.judge.distance(net)
        for name, flips, drops in self._detections.lost(net) if self._detections else ():
            distance.flips[name], distance.drops[name] = flips, drops
        if self._second_judge:
            distance.include(self._second_judge.distance(net))
        return distance

    def check_exact(self, net: Net, half: bool) -> None:
        gate.check_exact(self.judge.reference, self.task, net, half)

    def _single_limit(self) -> float | None:
        """The share of its score that one output or class may lose under `--max-drop`, which limits only their mean."""
        options = self._options
        if not options.max_drop or options.score or options.max_error is not None:
            return None
        return max(SETTINGS.most_single_drop, SETTINGS.single_per_point * options.max_drop)

    def _reference(self, samples: Samples) -> Reference:
        names = [part.name for part in self.task.parts]
        return Reference(self._runner.engine, self._net, names, self._runner.batches(samples))

    def _judge(self, samples: Samples) -> Judge:
        return Judge(self._reference(samples), self.task)

    def _class_judge(self, probes: Probes | None, otherwise: Judge) -> ClassJudge:
        if probes is None:
            return ClassJudge(otherwise)
        judge = self._judge(probes.samples)
        return ClassJudge(judge, weights=np.array([probes.weights[item] for item in judge.reference.items]))

    @cached_property
    def _classes(self) -> ClassJudge:
        return self._class_judge(self.data.probes, self.judge)

    @cached_property
    def _guiding_classes(self) -> ClassJudge:
        return self._class_judge(self.data.guide, self.validation)

    @cached_property
    def _second_judge(self) -> Judge | None:
        if not self._second_stage:
            return None
        batches = self._runner.batches(self.data.test or self.data.families[0], 1)
        return judge_second_stage(self._runner.engine, self._net, self._second_stage, batches)

    @cached_property
    def _detections(self) -> Detections | None:
        if not (self._real and self.data.validation and suppressions(self._net)):
            return None
        threshold = max((part.threshold for part in self.task.parts if part.threshold), default=None)
        batches = self._runner.batches(self.data.test, 1)
        return Detections(self._runner.engine, self._net, batches, threshold, self.judge.confident or 0.0)


def refusal(
    options: Options, distance: Distance, score: Drop | None, default: gate.Objection | None
) -> gate.Objection | None:
    """The user's limits take the place of the `default` gate."""
    error, limit = distance.error, options.max_error
    if limit is not None and error > limit:
        return gate.Objection(f"the error {error:.3g} is over --max-error {limit:g}", gate.error_excess(error, limit))
    if not (score and options.max_drop):
        return default if limit is None else None
    if score.high <= options.max_drop:
        return None
    reason = f"{score.name} fell by {'an estimated ' * score.estimated}{score.drop:.3g}"
    reason += (
        f" points and perhaps by {score.high:.3g}" * bool(score.samples) + f", over --max-drop {options.max_drop:g}"
    )
    if (room := options.max_drop - score.drop) > 0:
        needed = 2 * score.samples * ((score.high - score.drop) / room) ** 2
        reason += f" (about {float(f'{needed:.2g}'):,.0f} samples would tell)"
    return gate.Objection(reason, score.high / options.max_drop)
