"""The latency model: predicts, without a clock, how long a net takes in onnxruntime after any choice of moves.

`describe.py` turns nodes into operations, `operations.py` lists the work of each, and `cpus.py` has the rates. This
module answers the planner's questions from those. Times are nanoseconds of one thread. See `docs/latency.md`.
"""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from ..arrays import Array
from ..graph.units.groups import Structure
from .counts import full_widths, node_shares, unit_shares
from .cpus import CPUS, WEIGHTS, Cpu, typical_time
from .describe import Described, describe_net, describe_node
from .offers import Factored, Offer, Remainder, unchanged_last
from .operations import Convolution, Count, MatrixProduct, Operation, Scales
from .pricing import Effect, Pricing
from .terms import NO_NODE, Cost, Term, UnitShares


@dataclass(frozen=True, eq=False)
class _Step:
    """An operation of the net, with how its two widths follow the groups."""

    operation: Operation
    outputs: UnitShares
    inputs: UnitShares
    key: int  # of its node
    owner: int  # the key of the last node that multiplies, at or before it; it is timed and scaled with that
    runs: float  # in an average sample

    def narrowed(self, removed: Mapping[int, Count]) -> Operation:
        """Return the operation that is left when each group loses so many units."""
        outputs = 1 - sum(share * removed[group] for group, share in self.outputs.items())
        inputs = 1 - sum(share * removed[group] for group, share in self.inputs.items())
        return self.operation.narrowed(outputs, inputs)


@dataclass(frozen=True)
class _StepTerm:
    """The part of a step's time that scales in one way."""

    step: _Step
    scales: Scales
    time: float


class Latency:
    """The predicted time of one traced net."""

    def __init__(
        self,
        structure: Structure,
        runs: Callable[[Sequence[int]], Array] | None = None,
        batch: int = 1,
        int8: Collection[int] = (),
    ) -> None:
        """`runs` tells how often each of some nodes runs for a sample, where that is not once.

        The nodes whose keys are in `int8` count as running on integers, if that is faster.
        """
        self._structure = structure
        self._runs = runs
        self._batch = batch
        self._int8 = int8
        self._full = full_widths(structure)

    def in_int8(self, keys: Collection[int]) -> Latency:
        """Return the time of the same net where the nodes with these keys may run on integers."""
        return Latency(self._structure, self._runs, self._batch, keys)

    def total(self, cpu: Cpu) -> float:
        """Return the time of the net as it was traced."""
        return sum(step.runs * float(cpu.time([step.operation])) for step in self._steps)

    def operation(self, key: int) -> Operation:
        """Describe one node at work on one sample, so that a move can describe what it would make of it."""
        structure = self._structure
        return describe_node(structure.net, structure.seen, structure.net.nodes[key])

    def is_slower(self, group: int, candidates: Array, widths: Array) -> Array:
        """Tell, for each candidate width of a group, whether its nodes would take longer than they did, on any CPU.

        `group` is an index into the structure's groups, and the others have their `widths`.
        """
        slower = np.zeros(len(candidates), bool)
        if not len(candidates):
            return slower
        before = [step.operation for step in self._steps_of[group]]
        after = self._narrowed(group, candidates, widths)
        for cpu in CPUS.values():
            slower |= cpu.time(after) - cpu.time(before) > cpu.unnoticed_slowdown(before)
        return slower & (candidates < self._full[group])

    def saves_time(self, offer: Offer, alive: Array) -> Array:
        """Tell, for each option of an offer but the last, whether it makes the net faster on every CPU.

        `alive` marks the units that the lossless reduction leaves.
        """
        removed = {index: group.width - alive[group.units].sum() for index, group in enumerate(self._structure.groups)}
        faster = np.ones(len(offer.sizes) - 1, bool)
        for cpu in CPUS.values():
            saved = np.zeros(len(offer.sizes))
            for step, shares in self._scaled_steps(offer).items():
                saved += cpu.time([step.narrowed(removed)]) * (1 - shares)
            for step, pair in self._factored_steps(offer).items():
                saved[:-1] += _saved_by_factors(cpu, step, pair, removed)
            for added in offer.added:
                saved -= added.count * cpu.time([added.operation.batched(self._batch)])
            faster &= saved[:-1] > 0
        return faster

    def pricing(self, offers: Sequence[Offer], scales: Mapping[int, float] | None = None) -> Pricing:
        """Return the time of any choice among the offers, of which the first are the groups'.

        `scales`, from `measured_scales`, share the total out among the layers as it was measured.
        """
        cost = Cost(self._full, [_term(part, 1.0) for part in self._terms])
        widths = [self._effective_widths(group, offers[group].sizes, cost) for group in range(len(self._full))]
        if scales:
            cost = Cost(self._full, [_term(part, scales.get(part.step.owner, 1.0)) for part in self._terms])
        return Pricing(cost, offers, [self._effect(offer) for offer in offers], widths)

    def measured_scales(self, profile: Mapping[str, float]) -> dict[int, float]:
        """Return, for each layer that the profile shows, its measured share of the time over its modelled share.

        A `profile` holds measured times by the names of values.
        """
        measured = Counter[int]()
        for name in self._owners.keys() & profile.keys():
            measured.update({self._owners[name]: profile[name]})
        modelled = Counter[int]()
        for part in self._terms:
            modelled.update({part.step.owner: part.time * part.step.runs})
        owners = [owner for owner in sorted(+measured) if modelled[owner]]
        unit = sum(modelled[owner] for owner in owners) / (sum(measured[owner] for owner in owners) or 1)
        return {owner: unit * measured[owner] / modelled[owner] for owner in owners}

    @cached_property
    def _owners(self) -> dict[str, int]:
        """For each value, the key of the last node that multiplies on the way to it."""
        multiplying = {each.node.key for each in self._described if _multiplies(each.operation)}
        owners: dict[str, int] = {}
        for node in self._structure.net.ordered():
            before = [node.key] if node.key in multiplying else [owners[name] for name in node.reads if name in owners]
            if before:
                owners |= dict.fromkeys(node.outputs, max(before))
        return owners

    @cached_property
    def _described(self) -> list[Described]:
        return describe_net(self._structure.net, self._structure.seen)

    @cached_property
    def _steps(self) -> list[_Step]:
        keys = [each.node.key for each in self._described]
        runs = self._runs(keys) if self._runs else np.ones(len(keys))
        steps = []
        for each, count in zip(self._described, runs):
            outputs, inputs = self._shares(each)
            owner = self._owners.get(each.node.outputs[0], NO_NODE)
            operation = each.operation.batched(self._batch)
            if each.node.key in self._int8:
                operation = min(operation, replace(operation, int8=True), key=lambda form: float(typical_time([form])))
            steps.append(_Step(operation, outputs, inputs, each.node.key, owner, count))
        return steps

    @cached_property
    def _steps_of(self) -> list[list[_Step]]:
        """For each group, the steps that write, pass on or read its units."""
        found: list[list[_Step]] = [[] for _ in self._full]
        for step in self._steps:
            for group in step.outputs.keys() | step.inputs.keys():
                found[group].append(step)
        return found

    @cached_property
    def _terms(self) -> list[_StepTerm]:
        return [
            _StepTerm(step, scales, time)
            for step in self._steps
            for scales, time in _split_time(step.operation).items()
            if time
        ]

    @cached_property
    def _steps_by_key(self) -> dict[int, list[_Step]]:
        """For each node, its own steps and those that it owns."""
        found: dict[int, list[_Step]] = {}
        for step in self._steps:
            for key in {step.key, step.owner}:
                found.setdefault(key, []).append(step)
        return found

    @cached_property
    def _terms_of(self) -> dict[_Step, list[int]]:
        """For each step, the indices of its terms."""
        found: dict[_Step, list[int]] = {}
        for index, part in enumerate(self._terms):
            found.setdefault(part.step, []).append(index)
        return found

    def _scaled_steps(self, offer: Offer) -> dict[_Step, Array]:
        """Return the share of each step that an offer's options leave: that of its node, or else that of its owner."""
        return {
            step: offer.work_left.get(step.key, shares)
            for key, shares in offer.work_left.items()
            for step in self._steps_by_key.get(key, ())
        }

    def _factored_steps(self, offer: Offer) -> dict[_Step, Factored]:
        return {
            step: Factored(self._in_place_of(step, pair.first), self._in_place_of(step, pair.second))
            for key, pair in offer.factored.items()
            for step in self._steps_by_key.get(key, ())
            if _multiplies(step.operation)
        }

    def _in_place_of(self, step: _Step, operation: Operation) -> Operation:
        """Return an operation at the batch and the precision of the step that it replaces."""
        return replace(operation.batched(self._batch), int8=step.operation.int8)

    def _shares(self, described: Described) -> tuple[UnitShares, UnitShares]:
        structure = self._structure
        labels = structure.trace.labels
        operation = described.operation
        if isinstance(operation, Convolution) and described.node.key not in structure.layers:
            return unit_shares(structure, labels.get(described.output)), unit_shares(
                structure, labels.get(described.input)
            )
        if _multiplies(operation):
            return node_shares(structure, described.node)
        return unit_shares(structure, labels.get(described.output)), {}

    def _narrowed(self, group: int, candidates: Array, widths: Array) -> list[Operation]:
        """The operations of a group, each with an entry for every candidate width."""
        removed: dict[int, Count] = dict(enumerate(self._full - widths))
        removed[group] = self._full[group] - candidates
        return [step.narrowed(removed) for step in self._steps_of[group]]

    def _effective_widths(self, group: int, candidates: Array, modelled: Cost) -> Array:
        """Return the width that each candidate counts as, where time is taken to be proportional to widths.

        That is the width at which the smooth `modelled` time saves as much as the candidate really does. So 20 channels
        count as about 28: one CPU pads them to 24, and another to 32.
        """
        full = self._full[group]
        if not (candidates < full).any():
            return candidates
        saved = np.zeros(len(candidates))
        for step, narrowed in zip(self._steps_of[group], self._narrowed(group, candidates, self._full)):
            saved += step.runs * (typical_time([step.operation]) - typical_time([narrowed]))
        grid = np.linspace(full, 0.5, 5)
        widths = self._full.astype(float)
        smooth = []
        for width in grid:
            widths[group] = width
            smooth.append(modelled.whole - modelled(widths))
        return np.interp(saved, smooth, grid) if smooth[-1] > 0 else candidates

    def _effect(self, offer: Offer) -> Effect:
        left: dict[int, Remainder] = {}
        for step, shares in self._scaled_steps(offer).items():
            for index in self._terms_of.get(step, ()):
                left[index] = {Scales.BOTH: shares}
        for step, pair in self._factored_steps(offer).items():
            for index in self._terms_of.get(step, ()):
                left[index] = _left_by_factors(self._terms[index], pair, len(offer.sizes) - 1)
        added = np.zeros(len(offer.sizes))
        for each in offer.added:
            added += each.count * typical_time([each.operation.batched(self._batch)])
        return Effect(left, added)


def _multiplies(operation: Operation) -> bool:
    return isinstance(operation, Convolution | MatrixProduct)


def _split_time(operation: Operation) -> dict[Scales, Count]:
    """Return an operation's typical time, split by which of its widths each part is proportional to."""
    times: dict[Scales, Count] = dict.fromkeys((Scales.NEITHER, Scales.OUTPUTS, Scales.INPUTS, Scales.BOTH), 0.0)
    for cpu, weight in WEIGHTS.items():
        for work in operation.work(cpu.block):
            times[work.scales] = times[work.scales] + weight * cpu.price(work)
    return times


def _term(part: _StepTerm, scale: float) -> Term:
    step = part.step
    outputs = step.outputs if Scales.OUTPUTS in part.scales else {}
    inputs = step.inputs if Scales.INPUTS in part.scales else {}
    return Term(float(part.time * step.runs * scale), outputs, inputs, step.owner)


def _saved_by_factors(cpu: Cpu, step: _Step, pair: Factored, removed: Mapping[int, Count]) -> Count:
    whole = step.narrowed(removed)
    first = pair.first.narrowed(1, whole.inputs / step.operation.inputs)
    second = pair.second.narrowed(whole.outputs / step.operation.outputs, 1)
    return cpu.time([whole]) - cpu.time([first, second])


def _left_by_factors(part: _StepTerm, pair: Factored, options: int) -> Remainder:
    """The term that follows both widths of a layer stands for the whole time of its factors, and its others go."""
    nothing = np.zeros(options)
    if part.scales is not Scales.BOTH:
        return unchanged_last({Scales.BOTH: nothing})
    first = _split_time(pair.first)
    second = _split_time(pair.second)
    times = {
        Scales.INPUTS: _total(first, [Scales.INPUTS, Scales.BOTH]),
        Scales.OUTPUTS: _total(second, [Scales.OUTPUTS, Scales.BOTH]),
        Scales.NEITHER: _total(first, [Scales.OUTPUTS, Scales.NEITHER])
        + _total(second, [Scales.INPUTS, Scales.NEITHER]),
    }
    return unchanged_last({scales: nothing + time / part.time for scales, time in times.items()})


def _total(times: Mapping[Scales, Count], parts: Iterable[Scales]) -> Count:
    return sum(times[scales] for scales in parts)
