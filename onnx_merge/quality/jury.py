"""All the judges of a run, and their verdict."""

from collections.abc import Sequence
from dataclasses import dataclass

from ..data.calibration import Calibration
from ..errors import GateError
from ..graph.net import Net
from ..graph.surgery import Student
from ..progress import announce
from ..runtime.runner import Runner
from ..runtime.samples import Samples
from . import gate
from .judge import Distance, Judge, Reference
from .parts import Part
from .task import Task, identify


@dataclass(frozen=True)
class Verdict:
    distance: Distance  # on the real samples or, without any, on the worst synthetic family
    real: bool
    variety: float | None
    objection: gate.Objection | None


class Jury:
    """`validation` and `checks` serve choices. The verdict is on samples that no fit, choice or search has seen."""

    def __init__(self, runner: Runner, net: Net, parts: list[Part], data: Calibration, task: str | None) -> None:
        def reference(samples: Samples) -> Reference:
            return Reference(runner.engine, net, [part.name for part in parts], runner.batches(samples))

        self._real, self.task = bool(data.test), Task("regression", parts)
        if data.validation:  # the run is lossy
            outputs = reference(data.validation)
            self.task = identify(parts, list(outputs), data.tabular, task)
            self.validation, self.checks = Judge(outputs, self.task), [*map(reference, data.checks)] or [outputs]
        self._judges = [Judge(reference(samples), self.task) for samples in (data.test, *data.families) if samples]
        if data.validation and not self._judges[0].variation:
            kind = "the held-out data" if self._real else "synthetic inputs"
            remedy = "more inputs, and varied ones" if self._real else "real inputs with --data, or their --input-range"
            raise GateError(f"the model's outputs do not vary on {kind}, so no error can be measured; pass {remedy}")

    def choose(self, candidates: Sequence[Student], limit: float | None) -> tuple[Student, Verdict]:
        """The first candidate whose error is within any `limit`, or else the last."""
        announce("Validating")
        for candidate in candidates:
            verdict = self._verdict(candidate.net)
            if limit is None or verdict.distance.error <= limit:
                break
        return candidate, verdict

    def _verdict(self, net: Net) -> Verdict:
        found = [judge.distance(net) for judge in self._judges]
        objection = gate.objection(self.task, found[0] if self._real else None, found[self._real :])
        distance = found[0] if self._real else max(found, key=lambda distance: distance.error)
        return Verdict(distance, self._real, self._judges[0].variety, objection)

    def check_exact(self, net: Net, half: bool) -> None:
        gate.check_exact(self._judges[0].reference, self.task, net, half)
