"""Sets up the judges of a run, and takes their verdict."""

from collections.abc import Sequence
from dataclasses import dataclass

from ..data.calibration import Calibration
from ..errors import GateError
from ..graph.net import Net
from ..runtime.runner import Runner
from . import gate
from .judge import Distance, Judge, Reference
from .task import Task


@dataclass(frozen=True)
class Verdict:
    distance: Distance  # on the real samples or, without any, on the worst synthetic family
    samples: int
    real: bool
    variety: float | None
    objection: gate.Objection | None


class Jury:
    """The judges of the samples that no fit, choice or search has seen."""

    def __init__(self, runner: Runner, net: Net, task: Task, data: Calibration) -> None:
        self.task, self._real, names = task, bool(data.test), [part.name for part in task.parts]
        sets = [samples for samples in (data.test, *data.families) if samples]
        self.judges: Sequence[Judge] = [
            Judge(Reference(runner.engine, net, names, runner.batches(s)), task) for s in sets
        ]

    def check_varied(self) -> None:
        if not self.judges[0].variation:
            kind = "the held-out data" if self._real else "synthetic inputs"
            remedy = "more inputs, and varied ones" if self._real else "real inputs with --data, or their --input-range"
            raise GateError(f"the model's outputs do not vary on {kind}, so no error can be measured; pass {remedy}")

    def verdict(self, net: Net) -> Verdict:
        found = [judge.distance(net) for judge in self.judges]
        objection = gate.objection(self.task, found[0] if self._real else None, found[self._real :])
        at = 0 if self._real else max(range(len(found)), key=lambda at: found[at].error)
        return Verdict(found[at], self.judges[at].samples, self._real, self.judges[at].variety, objection)
