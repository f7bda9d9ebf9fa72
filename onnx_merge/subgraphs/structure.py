"""The structure of a flat net, with what its layers and groups mean for the model."""

from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np

from ..arrays import Array
from ..graph.core.protos import nested
from ..graph.layers.layer import Layer
from ..graph.layers.readers import embeddings
from ..graph.ops.macs import holds_layers
from ..graph.shapes.observed import Observed
from ..graph.units.groups import Group, Structure
from .flatten import Flat, ScopeCopy

MOST_TRIPS = 2**20  # a larger trip count stands for "no limit"


class FlatStructure(Structure):
    """The layers and groups of a flat net.

    Attributes:
        spared_layers: The layers that get no lossy edit: those that no sample runs, and those that decide when an
            unbounded Loop ends, which after such an edit might never end.
        spared_groups: The groups that those layers read or write, each with the reason.
    """

    def __init__(self, flat: Flat, seen: Observed, shares: Sequence[float]) -> None:
        """`shares` tell how many of the samples take each route."""
        super().__init__(flat.net, seen)
        self.flat = flat
        self._shares = np.array(shares) / sum(shares)
        self._copy_of = self._locate_nodes()
        mean_runs = self._shares @ np.array(flat.routes)
        self._unreached_scopes = [scope for scope in flat.tree.scopes if not mean_runs[scope.index]]

        layers = [*self.layers.values(), *embeddings(self)]
        weights = {layer: set(self.net.stored_behind(layer.weight_name(self.net))) for layer in layers}
        self._unreached_layers = self._find_unreached_layers(weights)
        self._ending_layers = self._find_ending_layers(weights)
        self.spared_layers = list(dict.fromkeys(self._unreached_layers + self._ending_layers))
        self.spared_groups = dict.fromkeys(self._groups_of(self._unreached_layers), "no sample runs it")
        self.spared_groups |= dict.fromkeys(self._groups_of(self._ending_layers), "it decides when a Loop ends")

    def _locate_nodes(self) -> dict[int, ScopeCopy]:
        """Return the copy of a scope that each node lies in, by its key. A node's parts lie where its result does."""
        by_value = {name: scope_copy for scope_copy in self.flat.copies for name in scope_copy.names.values()}
        by_key = {}
        for key, node in reversed(self.net.nodes.items()):
            located = [by_value[name] for name in node.outputs if name in by_value]
            if located:
                by_key[key] = located[0]
                by_value |= {name: located[0] for name in node.reads if name not in self.flat.model_names}
        return by_key

    def _find_unreached_layers(self, weights: dict[Layer, set[str]]) -> list[Layer]:
        """Return the layers that no sample runs, and that share no weight with one that a sample does."""
        unreached = []
        fitted_weights = set()
        for layer, names in weights.items():
            if layer.key in self._copy_of and self._copy_of[layer.key].scope in self._unreached_scopes:
                unreached.append(layer)
            else:
                fitted_weights |= names
        return [layer for layer in unreached if fitted_weights.isdisjoint(weights[layer])]

    def _find_ending_layers(self, weights: dict[Layer, set[str]]) -> list[Layer]:
        """Return the layers behind the condition of an unbounded Loop, and those that share their weights."""
        keys = {node.key for node in self.net.upstream(self._unbounded_conditions())}
        ending_weights = {name for layer, names in weights.items() if layer.key in keys for name in names}
        return [layer for layer, names in weights.items() if not ending_weights.isdisjoint(names)]

    def _unbounded_conditions(self) -> Iterator[str]:
        """Yield the conditions that the bodies compute, of the Loops that no trip count bounds."""
        for node, name in self.flat.steering:
            if node.op != "Loop" or name in node.inputs:
                continue
            trip_count = self.net.constant(node.input(0))
            if not node.input(0) or (trip_count and trip_count.read().max() > MOST_TRIPS):
                yield name

    def _groups_of(self, layers: list[Layer]) -> list[Group]:
        return [group for group in self.groups if not {*group.rows, *group.columns}.isdisjoint(layers)]

    @property
    def shows_new_layers(self) -> bool:
        """Whether there is a layer that the model's top-level graph does not show."""
        return any(not self._copy_of[key].scope.is_top for key in self.layers if key in self._copy_of)

    @property
    def steering(self) -> set[str]:
        """The conditions and trip counts, and the values that they are computed from."""
        names = [name for _, name in self.flat.steering]
        return {*names, *(name for node in self.net.upstream(names) for name in node.reads)}

    @property
    def sometimes_empty(self) -> set[str]:
        """Every copy of the outputs that are empty on some route, as a merged decoder leaves an encoder's cache."""
        model_names = self.flat.model_names
        empty = {model_names[name] for name in self.net.outputs if 0 in self.seen.shape.get(name, ())}
        return {name for name in self.net.outputs if model_names[name] in empty}

    def runs(self, keys: Sequence[int]) -> Array:
        """Return `[nodes]`: how many runs of the model's node each of these stands for, in an average sample.

        The copies of a loop's body share all its iterations among them. A node that lies in no scope, such as a pin,
        stands for none.
        """
        copy_counts = Counter((scope_copy.scope, scope_copy.route) for scope_copy in self.flat.copies)
        runs = np.zeros(len(keys))
        for index, key in enumerate(keys):
            if key in self._copy_of:
                scope = self._copy_of[key].scope
                route = self._copy_of[key].route
                runs[index] = self._shares[route] * self.flat.routes[route][scope.index] / copy_counts[scope, route]
        return runs

    @property
    def subgraph_remarks(self) -> list[str]:
        """Nothing of a plain net's, as `remarks` ends with an account of each scope."""
        return []

    @property
    def remarks(self) -> list[str]:
        """What a user should know about the layers that are left alone, or that get lossless edits only."""
        remarks = super().remarks
        copied = {scope_copy.scope for scope_copy in self.flat.copies}
        spared = {self._copy_of[layer.key].scope for layer in self._unreached_layers}
        for scope in self._unreached_scopes:
            if scope in spared:
                remarks.append(f"no sample runs {scope.label}, so its own layers get lossless edits only")
            elif scope not in copied:
                remarks.append(f"no input was found that runs {scope.label}, so it is left alone")
        if self._ending_layers:
            remarks.append("layers that decide when an unbounded Loop ends get lossless edits only")
        unopened = []
        for scope in copied:
            unopened += [node for position, node in enumerate(scope.graph.node) if position not in scope.inner]
        if any(map(holds_layers, nested(unopened))):
            remarks.append("layers inside some subgraphs are left alone")
        return remarks
