"""The paper's methods and its baselines, group by group from the input, with no refit added."""

from collections.abc import Mapping

import numpy as np

from ..arrays import Array
from ..data.samples import Samples
from ..graph.groups import Group
from ..graph.layers import Layer
from ..graph.net import Net
from ..graph.surroundings import Surroundings
from ..methods import merge, windows
from ..methods.select import first_of_each
from ..runtime.stages import Stages
from .job import Job, Narrowed
from .rows import Pile, Sampler, input_rows

ROWS = 10_000
RIDGE = 1e-3


def prune(job: Job, net: Net, alive: Array, widths: Mapping[Group, int], method: str) -> Narrowed:
    """The l1, l2 and random baselines. A norm leaves out the inputs that have been deleted already."""
    result, rng = alive.copy(), job.rng("baseline")
    for group, width in widths.items():
        live = alive[group.units]
        incoming = [x.read(net)[0][at[live]][:, :, job.structure.masks(x, result)[1]] for x, at in group.rows.items()]
        order = merge.norm_order(_side_by_side(incoming), method, rng)
        group.keep_only(result, group.units[live][first_of_each(order, width, group.parts[live])])
    return job.narrowed(net, result)


def merge_clusters(
    job: Job, net: Net, alive: Array, widths: Mapping[Group, int], samples: Samples, method: str, features: str
) -> Narrowed:
    """Each cluster's representative takes the place of its strongest member, and keeps that member's PRelu slope or
    depthwise kernel. The net stays at full width until the end, with zeros where the other members were read."""
    merger = _Merger(job, net.copy(), alive.copy(), samples)
    clusters = {}
    for group in job.track("Merging", [group for group in job.structure.groups if group in widths]):
        clusters[group] = merger.narrow(group, widths[group], method, features)
    result = job.narrowed(merger.net, merger.alive)
    result.clusters = clusters
    return result


def _side_by_side(arrays: list[Array]) -> Array:
    return np.hstack([array.reshape(len(array), -1) for array in arrays])


class _Merger:
    def __init__(self, job: Job, net: Net, alive: Array, samples: Samples) -> None:
        self.job, self.net, self.alive = job, net, alive
        self.around = Surroundings(job.structure)
        goals = [layer.output for layer in job.structure.layers.values()]
        self.stages = Stages(job.engine, net, job.batches(samples, trim=True), goals)

    def narrow(self, group: Group, width: int, method: str, features: str) -> Array:
        """Returns each unit's representative, as an index in the group; -1 for a unit that was dead."""
        job, net, live = self.job, self.net, self.alive[group.units]
        masks = {layer: job.structure.masks(layer, self.alive) for layer in (*group.rows, *group.columns)}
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
        labels = merge.cluster(points, width, group.parts[live], job.options.seed, job.options.threads)
        scores = merge.contributions(incoming, bias, outgoing, job.options.gamma if method == "m-av" else (0, 0, 1))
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
        wanted = max(ROWS, self.job.options.samples or 0, 4 * columns * bool(layer.kernel.window.size))
        return Sampler(
            self.job.structure, layer, self.stages.batches, wanted, 3 * columns + layer.units, self.job.rng("paper")
        )

    def _activations(self, group: Group, live: Array) -> Array:
        """`[units, rows]`: the values that the group's first consumer reads."""
        layer, at = next(iter(group.columns.items()))
        sampler, pile = self._sampler(layer), Pile()
        for values in self.stages.fetch([layer.input, layer.output], sampler.count, advance=False):
            rows = input_rows(layer, values[layer.input], values[layer.output].shape, sampler.choose(values))
            pile.add(rows[:, rows.shape[1] // 2, at[live].ravel()])
        return pile.take().T.reshape(live.sum(), -1)

    def _regress(
        self, layer: Layer, members: Array, leaders: Array, labels: Array, alpha: Array, table: Array, bias: Array
    ) -> None:
        """Write M-logit's representatives into the `leaders` rows of `table` and `bias`."""
        options, sampler, inputs, outputs = self.job.options, self._sampler(layer), Pile(), Pile()
        for values in self.stages.fetch([layer.input, layer.output], sampler.count, advance=False):
            chosen, y = sampler.choose(values), values[layer.output]
            inputs.add(input_rows(layer, values[layer.input], y.shape, chosen))
            outputs.add(windows.rows(y, layer.kernel.out_axis, chosen))
        x, before, taps = inputs.take(), outputs.take(), table.shape[2]
        activation, parts = self._activation(layer), layer.kernel.parts
        each = members.shape[1]  # rows of a unit
        labels = (labels[:, None] * each + np.arange(each)).ravel()
        members, leaders, alpha = members.ravel(), leaders.ravel(), alpha.repeat(each)
        table[leaders] = 0
        for part in range(parts):
            read = self.job.structure.masks(layer, self.alive)[1] & (
                np.arange(layer.inputs) * parts // layer.inputs == part
            )
            inside = members * parts // layer.units == part
            clusters, local = np.unique(labels[inside], return_inverse=True)
            weights, bias[leaders[clusters]] = merge.inverse_regression(
                x.compress(np.tile(read, taps), 1), before.take(members[inside], 1), local, alpha[inside], activation,
                options.epsilon, RIDGE if options.ridge is None else options.ridge,
            )  # fmt: skip
            table[np.ix_(leaders[clusters], np.flatnonzero(read))] = windows.unflat(weights, taps)

    def _activation(self, layer: Layer) -> merge.Activation | None:
        """The layer's activation as onnxruntime computes it."""
        if (found := self.around.activation(layer)) is None:
            return None
        dtype = self.job.structure.seen.dtype[layer.output]
        session = self.job.engine.part(self.job.structure.net, found[0], {layer.output: np.zeros(1, dtype)}, [found[1]])

        def apply(x: Array) -> Array:
            return (
                session.run({layer.output: x.astype(dtype, copy=False)})[found[1]]
                .reshape(x.shape)
                .astype(np.float32, copy=False)
            )

        grid = np.sinh(np.linspace(-10, 10, 8001))
        return merge.Activation(apply, grid, apply(grid).astype(float))
