"""The paper's methods (M-av, M-logit) and its baselines, group by group from the input, with no refit added."""

from collections.abc import Sequence

import numpy as np

from ...arrays import Array, generator
from ...costs.offers import Offer
from ...costs.terms import Cost
from ...graph.core.net import Net
from ...graph.layers.layer import Layer
from ...graph.layers.surroundings import Surroundings
from ...graph.units.groups import Group, Structure
from ...graph.units.student import Student
from ...graph.units.surgery import narrow
from ...methods import merge, obs, windows
from ...options import Options
from ...progress import track
from ...recovery.teacher import TeacherStats
from ...runtime.layerwise import LayerwiseRunner
from ...runtime.rows import Sampler, input_rows, joined
from ...runtime.runner import Runner
from ...runtime.samples import Samples
from ...settings import SETTINGS
from ..move import Move
from ..scaling import Change


class Paper(Move):
    name = "narrow"

    def __init__(
        self, structure: Structure, alive: Array, widths: Sequence[Array], cost: Cost, options: Options
    ) -> None:
        """`alive` marks the units that are not dead, and `widths` are those that each group may take."""
        self._structure = structure
        self._alive = alive
        self._options = options
        self.offers = [Offer(allowed) for allowed in widths]
        equal_ratios(self.offers, cost)

    def predict(self, stats: TeacherStats) -> list[Change]:
        self._fitting = stats.fitting
        return []

    def rewrite(self, student: Student, sizes: Array) -> None:
        """Each cluster's representative takes the place of its strongest member, and keeps that member's PRelu slope
        or depthwise kernel. The net stays at full width until the end, with zeros where the others were read."""
        pairs = zip(self._structure.groups, sizes.tolist())
        widths = {group: width for group, width in pairs if width < self._alive[group.units].sum()}
        for group in widths:  # dead units that were kept for speed go first
            student.alive[group.units] = self._alive[group.units]
        if self._options.method.startswith("m-"):
            student.net = student.net.copy()
            merger = _Merger(self._structure, student, self._fitting.runner, self._fitting.samples, self._options)
            student.clusters = {group: merger.narrow(group, widths[group]) for group in track("Merging", list(widths))}
        else:
            self._prune(student.net, student.alive, widths)
        student.net = narrow(student.net, self._structure, student.alive)

    def _prune(self, net: Net, alive: Array, widths: dict[Group, int]) -> None:
        """The l1, l2 and random baselines. A norm leaves out the inputs that have been deleted already."""
        rng = generator(self._options.seed, "baseline")
        for group, width in widths.items():
            live = alive[group.units]
            tables = [
                x.read(net)[0][at[live]][:, :, self._structure.masks(x, alive)[1]] for x, at in group.rows.items()
            ]
            order = merge.norm_order(_side_by_side(tables), self._options.method, rng)
            group.keep_only(alive, group.units[live][obs.first_of_each(order, width, group.parts[live])])


def _side_by_side(arrays: list[Array]) -> Array:
    return np.hstack([array.reshape(len(array), -1) for array in arrays])


class _Merger:
    def __init__(self, structure: Structure, start: Student, runner: Runner, samples: Samples, options: Options):
        self.structure, self.net, self.alive, self.options = structure, start.net, start.alive, options
        goals = [layer.output for layer in structure.layers.values()]
        self.stages = LayerwiseRunner(runner.engine, self.net, runner.batches(samples, trim=True), goals)

    def narrow(self, group: Group, width: int) -> Array:
        """Returns each unit's representative, as an index in the group; -1 for a unit that was dead."""
        options, net, live = self.options, self.net, self.alive[group.units]
        method, features = options.method, options.cluster
        masks = {layer: self.structure.masks(layer, self.alive) for layer in (*group.rows, *group.columns)}
        tables = {layer: layer.read(net) for layer in masks}
        incoming = _side_by_side([tables[x][0][at[live]][:, :, masks[x][1]] for x, at in group.rows.items()])
        bias = _side_by_side([tables[x][1][at[live]] for x, at in group.rows.items()])
        outgoing = _side_by_side(
            [tables[x][0][masks[x][0]].swapaxes(0, 1)[at[live]] for x, at in group.columns.items()]
        )
        if features == "activation" or method == "m-logit":
            first = next(iter(group.rows))
            self.stages.advance_to(first.input, self._sampler(first).count)
        points = self._activations(group, live) if features == "activation" else np.hstack([incoming, bias, outgoing])
        labels = merge.cluster(points, width, group.parts[live], options.seed, options.threads)
        scores = merge.contributions(incoming, bias, outgoing, options.gamma if method == "m-av" else (0, 0, 1))
        share, order = merge.shares(scores, labels), np.lexsort((-scores, labels))
        leaders = np.flatnonzero(live)[order[np.unique(labels[order], return_index=True)[1]]]
        for layer, at in group.rows.items():
            table, offset = map(np.array, layer.read(net))
            if method == "m-logit":
                self._regress(layer, at[live], at[leaders], labels, share, table, offset)
            else:
                table[at[leaders]], offset[at[leaders]] = (
                    merge.cluster_sums(x[at[live]], labels, share) for x in (table, offset)
                )
            layer.write(net, table, offset)
        for layer, at in group.columns.items():
            table, offset = layer.read(net)
            columns = table.swapaxes(0, 1).copy()
            merged = merge.cluster_sums(
                columns[at[live]], labels, np.bincount(labels)[labels] * share if method == "m-av" else None
            )
            columns[at], columns[at[leaders]] = 0, merged
            layer.write(net, columns.swapaxes(0, 1), offset)
        group.keep_only(self.alive, group.units[leaders])
        representatives = np.full(group.width, -1)
        representatives[live] = leaders[labels]
        return representatives

    def _sampler(self, layer: Layer) -> Sampler:
        columns = layer.inputs * layer.kernel.window.taps
        wanted = max(SETTINGS.samples, self.options.samples or 0, 4 * columns * bool(layer.kernel.window.size))
        return Sampler(
            self.structure,
            layer,
            self.stages.batches,
            wanted,
            3 * columns + layer.units,
            generator(self.options.seed, "paper"),
        )

    def _activations(self, group: Group, live: Array) -> Array:
        """`[units, rows]`: the values that the group's first consumer reads."""
        layer, at = next(iter(group.columns.items()))
        sampler, parts = self._sampler(layer), []
        for values in self.stages.fetch([layer.input, layer.output], sampler.count, advance=False):
            rows = input_rows(layer, values[layer.input], values[layer.output].shape, sampler.choose(values))
            parts.append(rows[:, rows.shape[1] // 2, at[live].ravel()])
        return joined(parts).T.reshape(live.sum(), -1)

    def _regress(
        self, layer: Layer, members: Array, leaders: Array, labels: Array, alpha: Array, table: Array, bias: Array
    ) -> None:
        """Write M-logit's representatives into the `leaders` rows of `table` and `bias`."""
        options, sampler, inputs, outputs = self.options, self._sampler(layer), [], []
        for values in self.stages.fetch([layer.input, layer.output], sampler.count, advance=False):
            chosen, y = sampler.choose(values), values[layer.output]
            inputs.append(input_rows(layer, values[layer.input], y.shape, chosen))
            outputs.append(windows.rows(y, layer.kernel.out_axis, chosen))
        x, before, taps = joined(inputs), joined(outputs), table.shape[2]
        activation, parts = self._activation(layer), layer.kernel.parts
        each = members.shape[1]  # rows of a unit
        labels = (labels[:, None] * each + np.arange(each)).ravel()
        members, leaders, alpha = members.ravel(), leaders.ravel(), alpha.repeat(each)
        table[leaders] = 0
        for part in range(parts):
            read = self.structure.masks(layer, self.alive)[1] & (
                np.arange(layer.inputs) * parts // layer.inputs == part
            )
            inside = members * parts // layer.units == part
            clusters, local = np.unique(labels[inside], return_inverse=True)
            weights, bias[leaders[clusters]] = merge.inverse_regression(
                x.compress(np.tile(read, taps), 1), before.take(members[inside], 1), local, alpha[inside], activation,
                options.epsilon, SETTINGS.ridge if options.ridge is None else options.ridge,
            )  # fmt: skip
            table[np.ix_(leaders[clusters], np.flatnonzero(read))] = windows.unflat(weights, taps)

    def _activation(self, layer: Layer) -> merge.Activation | None:
        """The layer's activation as onnxruntime computes it."""
        if (found := Surroundings(self.structure).activation(layer)) is None:
            return None
        dtype = self.structure.seen.dtype[layer.output]
        session = self.stages.engine.part(self.structure.net, found[0], {layer.output: np.zeros(1, dtype)}, [found[1]])

        def apply(x: Array) -> Array:
            return (
                session.run({layer.output: x.astype(dtype, copy=False)})[found[1]]
                .reshape(x.shape)
                .astype(np.float32, copy=False)
            )

        grid = np.sinh(np.linspace(-10, 10, 8001))
        return merge.Activation(apply, grid, apply(grid).astype(float))


def equal_ratios(offers: Sequence[Offer], cost: Cost) -> None:
    """Give the groups' offers losses whose best allocation keeps the same share of each."""
    for offer, price in zip(offers, cost.prices(cost.full) * cost.full / max(cost.whole, 1)):
        offer.loss = (price + 1e-30) * np.log(offer.sizes[-1] / offer.sizes)
