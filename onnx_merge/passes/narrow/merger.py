"""Applies the paper's neuron merging to a net: clusters each group's units, and replaces each cluster by one unit.

The merged unit takes the place of the cluster's strongest member, its leader, and so keeps that member's PRelu slope
or depthwise kernel. The formulas are in `methods/merge.py`.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from ...arrays import Array, generator
from ...graph.layers.layer import Layer
from ...graph.layers.surroundings import Surroundings
from ...graph.units.groups import Group, Structure
from ...graph.units.student import Student
from ...methods import merge, windows
from ...progress import track
from ...runtime.layerwise import LayerwiseRunner
from ...runtime.rows import Sampler, input_rows, joined
from ...runtime.runner import Runner
from ...runtime.samples import Samples
from .unit_weights import biases, incoming_weights, outgoing_weights

OUTGOING_ONLY = (0, 0, 1)  # the γ with which M-av's score is M-logit's: the norm of the outgoing weights
CONV_ROWS_PER_COLUMN = 4  # a Conv has positions to spare, so its regression gets at least so many rows a column
INPUT_COPIES = 3  # the regression holds each input row about so many times, which counts against the memory cap
ACTIVATION_GRID = np.sinh(np.linspace(-10, 10, 8001))  # where an activation is tabulated: finely near 0, up to ±11,000


@dataclass(frozen=True)
class MergeOptions:
    """How units are clustered and merged."""

    regresses: bool  # M-logit if so, and else M-av
    by_activation: bool  # C-activation if so, and else C-weight
    gamma: tuple[float, float, float]  # M-av's factors for the norms of incoming weights, bias and outgoing weights
    epsilon: float  # how far inside the activation's range M-logit clips its targets
    ridge: float  # of M-logit's regression
    rows: int  # of activations to sample
    seed: int
    threads: int | None


def merge_groups(
    structure: Structure,
    student: Student,
    widths: Mapping[Group, int],
    runner: Runner,
    samples: Samples,
    options: MergeOptions,
) -> None:
    """Merge each group down to its width, in order, with activations from the net as merged so far.

    This sets the student's `net`, `alive` and `clusters`. The net stays at full width, with zeros where the units
    that were merged away had been read.
    """
    student.net = student.net.copy()
    merger = _Merger(structure, student, runner, samples, options)
    student.clusters = {group: merger.merge_group(group, widths[group]) for group in track("Merging", list(widths))}


@dataclass(frozen=True)
class _Clustering:
    """The clusters of one group. `members` and `leaders` hold indices in the group."""

    members: Array  # [live units]
    labels: Array  # [live units]: the cluster of each member
    shares: Array  # [live units]: the weight of each member in its cluster's mean
    leaders: Array  # [clusters]: the member with the highest score


class _Merger:
    """Merges the groups of one student in place."""

    def __init__(
        self, structure: Structure, student: Student, runner: Runner, samples: Samples, options: MergeOptions
    ) -> None:
        self._structure = structure
        self._student = student
        self._options = options
        outputs = [layer.output for layer in structure.layers.values()]
        self._runner = LayerwiseRunner(runner.engine, student.net, runner.batches(samples, trim=True), outputs)

    def merge_group(self, group: Group, width: int) -> Array:
        """Merge a group into `width` units. Returns each unit's leader, as an index in the group; -1 if it was dead."""
        if self._options.by_activation or self._options.regresses:
            # The values up to the group's first producer are final, so they are computed only once.
            first = next(iter(group.rows))
            self._runner.advance_to(first.input, self._sampler(first).count)

        clustering = self._cluster(group, width)
        for layer, unit_rows in group.rows.items():
            self._merge_rows(layer, unit_rows, clustering)
        for layer, unit_columns in group.columns.items():
            self._merge_columns(layer, unit_columns, clustering)
        group.keep_only(self._student.alive, group.units[clustering.leaders])

        leader_of = np.full(group.width, -1)
        leader_of[clustering.members] = clustering.leaders[clustering.labels]
        return leader_of

    def _cluster(self, group: Group, width: int) -> _Clustering:
        """Divide the group's live units into `width` clusters, and score them."""
        options = self._options
        members = np.flatnonzero(self._student.alive[group.units])
        incoming = incoming_weights(self._structure, self._student, group)
        bias = biases(self._student, group)
        outgoing = outgoing_weights(self._structure, self._student, group)
        features = self._activations(group, members) if options.by_activation else np.hstack([incoming, bias, outgoing])
        labels = merge.cluster(features, width, group.parts[members], options.seed, options.threads)

        gamma = OUTGOING_ONLY if options.regresses else options.gamma
        scores = merge.contributions(incoming, bias, outgoing, gamma)
        order = np.lexsort((-scores, labels))  # by cluster, and within each by falling score
        _, cluster_starts = np.unique(labels[order], return_index=True)
        return _Clustering(members, labels, merge.shares(scores, labels), members[order[cluster_starts]])

    def _merge_rows(self, layer: Layer, unit_rows: Array, clustering: _Clustering) -> None:
        """Write the merged units' incoming weights and biases into a producer. `unit_rows` is `[units, rows each]`."""
        table, bias = map(np.array, layer.read(self._student.net))
        if self._options.regresses:
            self._regress(layer, unit_rows, clustering, table, bias)
        else:
            members = unit_rows[clustering.members]
            leaders = unit_rows[clustering.leaders]
            table[leaders] = merge.cluster_sums(table[members], clustering.labels, clustering.shares)
            bias[leaders] = merge.cluster_sums(bias[members], clustering.labels, clustering.shares)
        layer.write(self._student.net, table, bias)

    def _merge_columns(self, layer: Layer, unit_columns: Array, clustering: _Clustering) -> None:
        """Write the merged units' outgoing weights into a consumer, and zeros for the group's other units.

        M-logit takes the sum of the members' weights, and M-av their weighted mean times the cluster's size.
        """
        factors = None
        if not self._options.regresses:
            cluster_sizes = np.bincount(clustering.labels)
            factors = cluster_sizes[clustering.labels] * clustering.shares

        table, bias = layer.read(self._student.net)
        columns = table.swapaxes(0, 1).copy()
        merged = merge.cluster_sums(columns[unit_columns[clustering.members]], clustering.labels, factors)
        columns[unit_columns] = 0
        columns[unit_columns[clustering.leaders]] = merged
        layer.write(self._student.net, columns.swapaxes(0, 1), bias)

    def _regress(self, layer: Layer, unit_rows: Array, clustering: _Clustering, table: Array, bias: Array) -> None:
        """Write M-logit's merged units into the leaders' rows of a producer's `table` and `bias`."""
        inputs, preactivations = self._inputs_and_outputs(layer)
        activation = self._activation(layer)

        # A unit may own several rows. The first rows of a cluster's members are merged, then the second, and so on.
        rows_each = unit_rows.shape[1]
        members = unit_rows[clustering.members].ravel()
        leaders = unit_rows[clustering.leaders].ravel()
        labels = (clustering.labels[:, None] * rows_each + np.arange(rows_each)).ravel()
        alpha = clustering.shares.repeat(rows_each)

        # Each part of a grouped Conv reads only its own inputs, and so has its own regression.
        parts = layer.kernel.parts
        taps = table.shape[2]
        _, live_inputs = self._structure.masks(layer, self._student.alive)
        input_parts = np.arange(layer.inputs) * parts // layer.inputs
        member_parts = members * parts // layer.units
        table[leaders] = 0
        for part in range(parts):
            read = live_inputs & (input_parts == part)
            inside = member_parts == part
            clusters, part_labels = np.unique(labels[inside], return_inverse=True)
            weights, intercepts = merge.inverse_regression(
                inputs.compress(np.tile(read, taps), 1),
                preactivations.take(members[inside], 1),
                part_labels,
                alpha[inside],
                activation,
                self._options.epsilon,
                self._options.ridge,
            )
            table[np.ix_(leaders[clusters], np.flatnonzero(read))] = windows.unflat(weights, taps)
            bias[leaders[clusters]] = intercepts

    def _sampler(self, layer: Layer) -> Sampler:
        """Return a new sampler of a layer's rows. All samplers of one layer choose the same rows."""
        columns = layer.inputs * layer.kernel.window.taps
        wanted = self._options.rows
        if layer.kernel.window.size:
            wanted = max(wanted, CONV_ROWS_PER_COLUMN * columns)
        values_per_row = INPUT_COPIES * columns + layer.units
        rng = generator(self._options.seed, "paper")
        return Sampler(self._structure, layer, self._runner.batches, wanted, values_per_row, rng)

    def _activations(self, group: Group, members: Array) -> Array:
        """Return `[members, samples]`: the values that the group's first consumer reads at its central tap."""
        layer, unit_columns = next(iter(group.columns.items()))
        columns = unit_columns[members].ravel()
        sampler = self._sampler(layer)
        parts = []
        for values in self._runner.fetch([layer.input, layer.output], sampler.count, advance=False):
            rows = input_rows(layer, values[layer.input], values[layer.output].shape, sampler.choose(values))
            central_tap = rows.shape[1] // 2
            parts.append(rows[:, central_tap, columns])
        return joined(parts).T.reshape(len(members), -1)

    def _inputs_and_outputs(self, layer: Layer) -> tuple[Array, Array]:
        """Return matching samples of a layer's input `[n, taps · in]` and of its pre-activations `[n, out]`."""
        sampler = self._sampler(layer)
        inputs = []
        outputs = []
        for values in self._runner.fetch([layer.input, layer.output], sampler.count, advance=False):
            chosen = sampler.choose(values)
            y = values[layer.output]
            inputs.append(input_rows(layer, values[layer.input], y.shape, chosen))
            outputs.append(windows.rows(y, layer.kernel.out_axis, chosen))
        return joined(inputs), joined(outputs)

    def _activation(self, layer: Layer) -> merge.Activation | None:
        """Return the layer's activation function as onnxruntime computes it, or None if it has none."""
        found = Surroundings(self._structure).activation(layer)
        if found is None:
            return None
        nodes, output = found
        dtype = self._structure.seen.dtype[layer.output]
        session = self._runner.engine.part(self._structure.net, nodes, {layer.output: np.zeros(1, dtype)}, [output])

        def apply(x: Array) -> Array:
            y = session.run({layer.output: x.astype(dtype, copy=False)})[output]
            return y.reshape(x.shape).astype(np.float32, copy=False)

        return merge.Activation(apply, ACTIVATION_GRID, apply(ACTIVATION_GRID).astype(float))
