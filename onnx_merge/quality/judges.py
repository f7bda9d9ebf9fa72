"""An original net with the values that it is judged at, and its judges on each split of the samples."""

from collections.abc import Mapping, Sequence
from copy import copy
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
import onnx

from ..arrays import Array, Feed
from ..data.calibration import Calibration, Probes
from ..errors import GateError
from ..graph.core.net import Net
from ..graph.units.groups import Structure
from ..runtime.runner import Runner
from ..runtime.samples import Samples
from ..subgraphs import ModelView
from . import gate
from .classes import ClassJudge
from .detections import Detections, suppressions
from .distance import Distance
from .identify import identify
from .judge import Judge
from .pairing import JUDGED_SUFFIX, Pairing, pair_up
from .parts import Part, describe_ends
from .reference import Reference
from .second_stage import SecondStage, judge_second_stage
from .task import Task


@dataclass(frozen=True)
class JudgedNet:
    """An original net, how to run it, and the values (`parts`) at which a candidate is compared with it."""

    net: Net
    runner: Runner
    parts: list[Part]
    second_stage: SecondStage | None = None
    # What was added to the net to compute the parts:
    added_nodes: Sequence[onnx.NodeProto] = ()
    added_constants: dict[str, Array] = field(default_factory=dict)

    def reference(self, samples: Samples, parts: Sequence[Part] | None = None) -> Reference:
        """Run the original on some samples, and keep the values of the `parts`: by default, of all."""
        names = [part.name for part in (self.parts if parts is None else parts)]
        return Reference(self.runner.engine, self.net, names, self.runner.batches(samples))

    def with_parts(self, candidate: Net) -> Net:
        """Return a candidate in a form that computes the parts too."""
        if not self.added_nodes:
            return candidate
        candidate = candidate.copy()
        candidate.absorb(self.added_nodes, self.added_constants)
        return candidate


def judged_model(view: ModelView, top_level: JudgedNet) -> JudgedNet:
    """Return the model as its verdict reads it: at the parts of its `top_level` graph, or at the view's outputs."""
    if view.judged_outputs is None:
        return top_level
    model = view.model.net
    pairing = pair_models(view, top_level.parts, view.model, view.model_example)
    return replace(
        top_level,
        net=pairing.net,
        runner=view.model_runner(top_level.runner),
        parts=pairing.parts,
        added_nodes=[node.proto for key, node in pairing.net.nodes.items() if key not in model.nodes],
        added_constants={name: x.read() for name, x in pairing.net.stored.items() if name not in model.stored},
    )


def pair_models(view: ModelView, parts: list[Part], other: Structure, feed: Feed) -> Pairing:
    """Find the values at which the view's model, which has these `parts`, can be compared with an `other`."""
    if view.judged_outputs is None:
        return pair_up(view.model, other, parts, view.engine, feed)
    model = copy(view.model)
    model.net = model.net.copy()
    model.net.outputs = view.judged_outputs
    pairing = pair_up(model, other, [], view.engine, feed)
    pairing.net.outputs = view.model.net.outputs
    return replace(pairing, parts=[_as_its_layer_writes_it(view, part) for part in pairing.parts])


def _as_its_layer_writes_it(view: ModelView, part: Part) -> Part:
    """Complete the description of an output. Only the working net shows which layer writes it."""
    name = view.working_name(part.name.removesuffix(JUDGED_SUFFIX))
    if part.link or not name or name not in view.structure.seen.shape:
        return part
    (known,) = describe_ends(view.structure, [name])
    return replace(part, axis=known.axis, raw=known.raw, vocabulary=known.vocabulary)


class Judges:
    """Measures how far candidates are from one original net, on each split of the samples.

    Attributes:
        data: The samples.
        task: What the outputs mean.
        test: The judge on the held-out real samples or, without any, on the first synthetic family.
        all_tests: That judge, and then those of the other synthetic families. Only a verdict may consult these.
        has_real_test: Whether `test` has real samples.

    A lossy run, which has validation samples, also has these for its choices:
        validation: The judge on the validation samples.
        guide: The original's outputs on those, and on their variations that show rare classes.
        checks: The original's outputs on the samples on which training must gain.
    """

    def __init__(
        self, original: JudgedNet, data: Calibration, task_name: str | None, shares: Mapping[Part, Array] | None = None
    ) -> None:
        """`task_name` is the user's, if any. `shares` are those of the classes, where they have been counted."""
        self.original = original
        self.data = data
        self.task = Task("regression", original.parts)
        self.has_real_test = bool(data.test)
        if data.validation:
            outputs = self._reference(data.validation)
            self.task = identify(original.parts, outputs, data.tabular, task_name, shares)
            self.validation = Judge(outputs, self.task)
            self.guide = self._reference(data.validation + data.guide.samples) if data.guide else outputs
            self.checks = [self._reference(samples) for samples in data.checks] or [self.guide]
        self.all_tests = [self.on(samples) for samples in (data.test, *data.families) if samples]
        self.test = self.all_tests[0]
        if data.validation:
            self._check_outputs_vary()

    def on(self, samples: Samples) -> Judge:
        """Return a judge on further samples."""
        return Judge(self._reference(samples), self.task)

    def distance(self, net: Net) -> Distance:
        """Measure a net on the `test` samples. Where the model picks its own detections, those count, not its cells."""
        distance = self.test.distance(net)
        if self._detections:
            for name, flips, drops in self._detections.lost(net):
                distance.flips[name] = flips
                distance.drops[name] = drops
        if self._second_stage:
            distance.include(self._second_stage.distance(net))
        return distance

    def check_exact(self, net: Net, half: bool) -> None:
        """Raise unless a net gives the original's values, up to rounding: in 16 bits, if `half`."""
        gate.check_exact(self.test.reference, self.task, net, half)

    @cached_property
    def test_classes(self) -> ClassJudge:
        """Finds what each class loses on the test samples, or on their variations that show the rare classes."""
        return self._class_judge(self.data.probes, self.test)

    @cached_property
    def validation_classes(self) -> ClassJudge:
        """Does the same on the validation samples."""
        return self._class_judge(self.data.guide, self.validation)

    def _reference(self, samples: Samples) -> Reference:
        return self.original.reference(samples, self.task.parts)

    def _check_outputs_vary(self) -> None:
        if self.test.variation:
            return
        if self.has_real_test:
            kind = "the held-out data"
            remedy = "more inputs, and varied ones"
        else:
            kind = "synthetic inputs"
            remedy = "real inputs with --data, or their --input-range"
        raise GateError(f"the model's outputs do not vary on {kind}, so no error can be measured; pass {remedy}")

    def _class_judge(self, probes: Probes | None, otherwise: Judge) -> ClassJudge:
        if probes is None:
            return ClassJudge(otherwise)
        judge = self.on(probes.samples)
        return ClassJudge(judge, weights=np.array([probes.weights[item] for item in judge.reference.items]))

    @cached_property
    def _second_stage(self) -> Judge | None:
        original = self.original
        if not original.second_stage:
            return None
        batches = original.runner.batches(self.data.test or self.data.families[0], 1)
        return judge_second_stage(original.runner.engine, original.net, original.second_stage, batches)

    @cached_property
    def _detections(self) -> Detections | None:
        original = self.original
        if not (self.has_real_test and self.data.validation and suppressions(original.net)):
            return None
        threshold = max((part.threshold for part in self.task.parts if part.threshold), default=None)
        batches = original.runner.batches(self.data.test, 1)
        return Detections(original.runner.engine, original.net, batches, threshold, self.test.confident or 0.0)
