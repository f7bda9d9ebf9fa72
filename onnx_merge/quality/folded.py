"""Where the layers are edited in a flat net, what is timed and judged is the model folded back from it."""

from collections.abc import Iterator
from copy import copy
from dataclasses import replace

from ..arrays import Feed
from ..costs.timer import Timer
from ..graph.core.export import Parts
from ..graph.core.net import Net
from ..graph.units.groups import Structure
from ..runtime.engine import Engine
from ..settings import SETTINGS
from ..subgraphs.flatten import Flat
from ..subgraphs.fold import fold
from ..subgraphs.structure import FlatStructure
from .evaluator import Evaluator, ValidationResult, Verdict
from .gate import Objection, error_excess
from .judge import Distance, Judge, Reference
from .pairing import MARK, Pairing, pair_up
from .parts import describe_ends


def pair_outputs(first: Structure, second: Structure, flat: FlatStructure, engine: Engine, feed: Feed) -> Pairing:
    """Where a model with subgraphs is judged: at its outputs, but for those that a route leaves empty."""
    outputs, first, empty = first.net.outputs, copy(first), {flat.flat.real[name] for name in flat.sometimes_empty}
    first.net = first.net.copy()
    first.net.outputs = [name for name in outputs if name not in empty]
    pairing = pair_up(first, second, [], engine, feed)
    pairing.net.outputs = outputs
    own = flat.flat.copies[0].names
    for at, part in enumerate(pairing.parts):  # only the flat net shows which layer writes an output
        if not part.link and (name := own.get(part.name.removesuffix(MARK), "")) in flat.seen.shape:
            (known,) = describe_ends(flat, [name])
            pairing.parts[at] = replace(part, axis=known.axis, raw=known.raw, vocabulary=known.vocabulary)
    return pairing


class FoldedBench(Timer):
    def __init__(self, timer: Timer, flat: Flat) -> None:
        vars(self).update(vars(timer))
        self._timer, self._flat = timer, flat

    def exported(self, net: Net) -> Parts:
        return self._timer.exported(fold(self._flat, net))

    def profile(self, net: Net) -> dict[str, float]:
        """Nothing: one run shows one route, so the modelled times stand."""
        return {}


class FoldedJury(Evaluator):
    """Choices in training are the `inner` jury's, on the flat net. All else is the `outer` one's."""

    def __init__(
        self,
        inner: Evaluator,
        outer: Evaluator,
        structure: FlatStructure,
        ends: Net,
        borrowed: list[Reference],
        limit: float | None,
    ) -> None:
        """`ends` is the model with the nodes that compute the outer jury's parts.

        Branches that no held-out sample runs are held to the user's `limit`, on `borrowed` ones. So are the outputs
        that some route leaves empty, in the flat net.
        """
        vars(self).update(vars(inner))
        self.outer, self._inner, self._flat = outer, inner, (flat := structure.flat)
        self._unjudged = structure.sometimes_empty
        self._borrowed = [Judge(reference, outer.task) for reference in borrowed]
        self._limit = SETTINGS.synthetic_error if limit is None else limit
        added = [node.proto for key, node in ends.nodes.items() if key not in flat.tree.net.nodes]
        self._ends = added, {name: x.read() for name, x in ends.stored.items() if name not in flat.tree.net.stored}

    def judged(self, net: Net) -> Net:
        net = fold(self._flat, net).copy()
        net.absorb(*self._ends)
        return net

    def validate(self, net: Net) -> ValidationResult:
        return self.outer.validate(self.judged(net))

    def verdict(self, net: Net) -> Verdict:
        verdict = self.outer.verdict(judged := self.judged(net))
        for where, distance in () if verdict.refusal else self._further(net, judged):
            if (error := distance.error) > self._limit:
                reason = f"in {where}, the error is {error:.3g}, over {self._limit:g}"
                return replace(verdict, distance=distance, refusal=Objection(reason, error_excess(error, self._limit)))
        return verdict

    def _further(self, net: Net, judged: Net) -> Iterator[tuple[str, Distance]]:
        yield from (("a branch that no held-out sample runs", judge.distance(judged)) for judge in self._borrowed)
        if self._unjudged:
            squares = self._inner.judge.distance(net).squares
            yield (
                "an output that some branch leaves empty",
                Distance({n: x for n, x in squares.items() if n in self._unjudged}),
            )

    def check_exact(self, net: Net, half: bool) -> None:
        self._inner.check_exact(net, half)  # which also runs the branches that no sample does
        self.outer.check_exact(self.judged(net), half)
