"""The structure of a flat net, with what its layers and groups mean for the model."""

from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np

from ..arrays import Array
from ..graph.core.net import nested
from ..graph.layers.readers import embeddings
from ..graph.ops.macs import holds_layers
from ..graph.shapes.observed import Observed
from ..graph.units.groups import Structure
from .flatten import Copy, Flat

MOST_TRIPS = 2**20


class FlatStructure(Structure):
    def __init__(self, flat: Flat, seen: Observed, shares: Sequence[float]) -> None:
        """`shares` tell how many of the samples take each route."""
        super().__init__(flat.net, seen)
        self.flat, self._shares = flat, np.array(shares) / sum(shares)
        copies = {name: each for each in flat.copies for name in each.names.values()}
        self._copy: dict[int, Copy] = {}  # by node key. The parts of a node lie where their result does.
        for key, node in reversed(self.net.nodes.items()):
            if each := next((copies[name] for name in node.outputs if name in copies), None):
                self._copy[key] = each
                copies |= {name: each for name in node.reads if name and name not in flat.real}
        self._unreached = [s for s in flat.tree.scopes if not (self._shares @ np.array(flat.routes))[s.index]]
        for group in self.groups:
            group.frozen = next((why for pin, why in flat.pins.items() if pin in (group.frozen or "")), group.frozen)
        layers = [*self.layers.values(), *embeddings(self)]
        weights = {layer: set(self.net.stored_behind(layer.weight_name(self.net))) for layer in layers}
        apart = {
            layer for layer in layers if layer.key in self._copy and self._copy[layer.key].scope in self._unreached
        }
        used = {name for layer in layers if layer not in apart for name in weights[layer]}
        self._idle = [layer for layer in layers if layer in apart and used.isdisjoint(weights[layer])]
        ending = {node.key for node in self.net.upstream(self._endings())}
        held = {name for layer in layers if layer.key in ending for name in weights[layer]}
        self._ending = [layer for layer in layers if not held.isdisjoint(weights[layer])]
        self.spared_layers = list(dict.fromkeys(self._idle + self._ending))  # from every lossy edit
        self.spared_groups = {
            group: reason
            for spared, reason in ((self._idle, "no sample runs it"), (self._ending, "it decides when a Loop ends"))
            for group in self.groups
            if not {*group.rows, *group.columns}.isdisjoint(spared)
        }

    def _endings(self) -> Iterator[str]:
        """The conditions of the loops that no trip count bounds. After a lossy edit, such a loop might never end."""
        for node, name in self.flat.steering:
            most = self.net.constant(node.input(0))
            if node.op == "Loop" and (not node.input(0) or (most and most.read().max() > MOST_TRIPS)):
                yield from [name] * (name not in node.inputs)

    @property
    def shows_new_layers(self) -> bool:
        """Whether there is a layer that the model did not show as it was."""
        return any(self._copy[key].scope.index for key in self.layers if key in self._copy)

    @property
    def steering(self) -> set[str]:
        """The values that conditions and trip counts are computed from."""
        names = [name for _, name in self.flat.steering]
        return {*names, *(name for node in self.net.upstream(names) for name in node.reads)}

    @property
    def sometimes_empty(self) -> set[str]:
        """Every copy of the outputs that are empty on some route, as a merged decoder leaves an encoder's cache."""
        real, outputs = self.flat.real, self.net.outputs
        empty = {real[name] for name in outputs if 0 in self.seen.shape.get(name, ())}
        return {name for name in outputs if real[name] in empty}

    def runs(self, keys: Sequence[int]) -> Array:
        """For each node, how many runs of the model's node it stands for in an average sample."""
        copies = Counter((each.scope, each.route) for each in self.flat.copies)
        found = []
        for key in keys:
            if key not in self._copy:
                found.append(0.0)
                continue
            scope, route = self._copy[key].scope, self._copy[key].route
            found.append(self._shares[route] * self.flat.routes[route][scope.index] / copies[scope, route])
        return np.array(found)

    @property
    def subgraph_remarks(self) -> list[str]:
        return []

    @property
    def remarks(self) -> list[str]:
        found = super().remarks
        copied, spared = {each.scope for each in self.flat.copies}, {self._copy[x.key].scope for x in self._idle}
        for scope in self._unreached:
            if scope in spared:
                found.append(f"no sample runs {scope.label}, so its own layers get lossless edits only")
            elif scope not in copied:
                found.append(f"no input was found that runs {scope.label}, so it is left alone")
        found += ["layers that decide when an unbounded Loop ends get lossless edits only"] * bool(self._ending)
        others = (n for scope in copied for at, n in enumerate(scope.graph.node) if at not in scope.inner)
        return found + ["layers inside some subgraphs are left alone"] * any(map(holds_layers, nested(others)))
