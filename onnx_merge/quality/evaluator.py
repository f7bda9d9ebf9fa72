"""Decides whether a candidate is good enough: by the user's limits or, without any, by the default gate."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from ..graph.core.net import Net
from ..graph.units.student import Student
from ..progress import announce
from ..settings import SETTINGS
from ..subgraphs import ModelView
from . import gate
from .classes import ClassJudge, Shortfall
from .distance import Distance
from .judge import Judge
from .judges import Judges
from .score import SEARCH_MARGIN, Drop, Scorer


@dataclass(frozen=True)
class LossLimits:
    """The user's limits on what a result may lose."""

    max_error: float | None = None
    max_drop: float | None = None
    own_score: bool = False  # whether the drop is in the user's own function, which holds its own samples

    @property
    def sampled_drop(self) -> float | None:
        """The limit on the drop, if that is measured on our samples, and so has sampling noise."""
        return None if self.own_score else self.max_drop

    @property
    def single_drop(self) -> float | None:
        """The share of its score that one output or class may lose under `--max-drop`, which limits only their mean."""
        if not self.sampled_drop or self.max_error is not None:
            return None
        return max(SETTINGS.most_single_drop, SETTINGS.single_per_point * self.sampled_drop)


@dataclass(frozen=True)
class Verdict:
    """How a candidate did on samples that no fit and no choice has seen."""

    distance: Distance  # on the real samples or, without any, on the worst synthetic family
    real: bool  # whether there were real samples
    variety: float | None
    objection: gate.Objection | None  # of the default gate
    score: Drop | None
    refusal: gate.Objection | None  # by the user's limits or, without any, the default gate
    weakest: Shortfall | None = None  # the output or class that loses most
    single: bool = False  # whether that is over the default limit


@dataclass(frozen=True)
class ValidationResult:
    """How a candidate did on the validation samples, which a search may consult as often as it likes."""

    excess: float  # the loss as a multiple of the user's limit, or of the tighter of two
    drop: float | None
    error: float | None


class Evaluator:
    """Takes edited copies of the working net, and evaluates the models that they fold back into.

    Attributes:
        on_model: The judges of the model. The verdict and the report rest on them.
        on_working_net: The judges that guide training. They are the same, where the working net is the model.
    """

    def __init__(
        self,
        view: ModelView,
        on_model: Judges,
        on_working_net: Judges,
        limits: LossLimits,
        scorer: Scorer | None,
        unreached: Sequence[Judge] = (),
    ) -> None:
        """The `unreached` judges run the branches of the model that no held-out sample does."""
        self.on_model = on_model
        self.on_working_net = on_working_net
        self._view = view
        self._limits = limits
        self._scorer = scorer
        self._unreached = unreached

    def as_model(self, net: Net) -> Net:
        """Return what the judges `on_model` take for an edited working net."""
        return self.on_model.original.with_parts(self._view.fold(net))

    def validate(self, net: Net) -> ValidationResult:
        """Hold a net to the user's limits on the validation samples."""
        model = self.as_model(net)
        judges = self.on_model
        limits = self._limits
        drop = None
        error = None
        excess = 0.0
        if self._scorer and limits.max_drop:
            drop, bound = self._scorer.validate(model)
            excess = bound / limits.max_drop
        if limits.single_drop:
            shortfalls = gate.column_shortfalls(judges.validation.distance(model)) if judges.task.columns else []
            shortfalls += judges.validation_classes.shortfalls(model)
            excess = max(excess, SEARCH_MARGIN * gate.single_excess(shortfalls, limits.single_drop))
        if limits.max_error is not None and math.isfinite(limits.max_error):
            error = judges.validation.distance(model).error
            excess = max(excess, gate.error_excess(error, limits.max_error))
        return ValidationResult(math.inf if math.isnan(excess) else excess, drop, error)

    def choose(self, candidates: Iterable[Student]) -> tuple[Student, Verdict]:
        """Return the first of the `candidates` that is not refused, or else the last. The most compressed come first.

        Each try against `--max-drop` is another chance for a bad model to pass by luck. So there they are tried from
        the last, until one is refused: a bad one then passes only if the mildest bad one does. Statisticians call
        this fixed-sequence testing.
        """
        announce("Validating")
        if not self._limits.sampled_drop:
            for candidate in candidates:
                verdict = self.verdict(candidate.final)
                if not verdict.refusal:
                    break
            return candidate, verdict

        *more_compressed, chosen = candidates
        verdict = self.verdict(chosen.final)
        while more_compressed and not verdict.refusal:
            next_verdict = self.verdict(more_compressed[-1].final)
            if next_verdict.refusal:
                break
            chosen = more_compressed.pop()
            verdict = next_verdict
        return chosen, verdict

    def verdict(self, net: Net) -> Verdict:
        """Judge a net on the test samples, and then wherever those do not reach."""
        model = self.as_model(net)
        verdict = self._verdict_on_tests(model)
        if verdict.refusal:
            return verdict
        limit = SETTINGS.synthetic_error if self._limits.max_error is None else self._limits.max_error
        for place, distance in self._distances_beyond_tests(net, model):
            if distance.error > limit:
                reason = f"in {place}, the error is {distance.error:.3g}, over {limit:g}"
                refusal = gate.Objection(reason, gate.error_excess(distance.error, limit))
                return replace(verdict, distance=distance, refusal=refusal)
        return verdict

    def check_exact(self, net: Net, half: bool) -> None:
        """Raise unless a net gives the original's values, up to rounding: in 16 bits, if `half`."""
        if self.on_working_net is not self.on_model:
            self.on_working_net.check_exact(net, half)  # which also runs the branches that no sample does
        self.on_model.check_exact(self.as_model(net), half)

    def _verdict_on_tests(self, model: Net) -> Verdict:
        judges = self.on_model
        distances = [judges.distance(model), *(judge.distance(model) for judge in judges.all_tests[1:])]
        if judges.has_real_test:
            real = distances[0]
            synthetic = distances[1:]
            shortfalls = gate.column_shortfalls(real) + judges.test_classes.shortfalls(model)
            single = gate.single_objection(shortfalls, SETTINGS.most_single_drop)
        else:
            real = None
            synthetic = distances
            shortfalls = [shortfall for family in synthetic for shortfall in gate.column_shortfalls(family)]
            for judge in judges.all_tests:
                shortfalls += ClassJudge(judge, False).shortfalls(model)
            single = gate.single_objection(shortfalls, SETTINGS.most_unsure_drop, " on synthetic inputs")

        objection = gate.objection(judges.task, real, synthetic, judges.data.echoed) or single
        if objection and single:
            objection = replace(objection, excess=max(objection.excess, single.excess))

        distance = real or max(synthetic, key=lambda family: family.error)
        score = self._scorer.verdict(model) if self._scorer else None
        refusal = _refusal(self._limits, distance, score, objection)
        if not refusal and self._limits.single_drop:
            refusal = gate.single_objection(shortfalls, self._limits.single_drop)
        weakest = max(shortfalls, key=lambda shortfall: shortfall.lost, default=None)
        return Verdict(
            distance, judges.has_real_test, judges.test.variety, objection, score, refusal, weakest, bool(single)
        )

    def _distances_beyond_tests(self, net: Net, model: Net) -> Iterator[tuple[str, Distance]]:
        """Yield each place that the model's test samples do not show, in words, with the distance there."""
        for judge in self._unreached:
            yield "a branch that no held-out sample runs", judge.distance(model)
        if self._view.sometimes_empty:
            squares = self.on_working_net.test.distance(net).squares
            of_empty = {name: ratio for name, ratio in squares.items() if name in self._view.sometimes_empty}
            yield "an output that some branch leaves empty", Distance(of_empty)


def _refusal(
    limits: LossLimits, distance: Distance, score: Drop | None, default: gate.Objection | None
) -> gate.Objection | None:
    """Return why a result is refused, if it is. The user's limits take the place of the `default` gate."""
    error = distance.error
    if limits.max_error is not None and error > limits.max_error:
        reason = f"the error {error:.3g} is over --max-error {limits.max_error:g}"
        return gate.Objection(reason, gate.error_excess(error, limits.max_error))
    if score and limits.max_drop:
        return _drop_objection(score, limits.max_drop)
    return default if limits.max_error is None else None


def _drop_objection(score: Drop, limit: float) -> gate.Objection | None:
    """Object unless the upper end of the drop's confidence interval is within the limit."""
    if score.high <= limit:
        return None
    qualifier = "an estimated " if score.estimated else ""
    reason = f"{score.name} fell by {qualifier}{score.drop:.3g}"
    if score.samples:
        reason += f" points and perhaps by {score.high:.3g}"
    reason += f", over --max-drop {limit:g}"
    room = limit - score.drop
    if room > 0:
        reason += f" (about {score.samples_for(room)} samples would tell)"
    return gate.Objection(reason, score.high / limit)
