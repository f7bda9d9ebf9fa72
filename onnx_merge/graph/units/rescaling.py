"""Finds the channels that can be divided by a positive number without changing the outputs, and divides them.

The layers that write such a channel are divided by the number, and those that read it are multiplied. Between them
there may be only ops that keep multiples, as a Relu, a pool or a residual Add does. A depthwise Conv both reads and
writes, so the numbers on its two sides are independent. A normalisation writes, but its input must stay as it is.
"""

from collections.abc import Collection, Iterable
from math import prod

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from ...arrays import Array
from ..core.net import Net, Node
from ..layers.channels import ChannelWeights
from ..layers.layer import Layer, find_layers
from ..ops import Trait, has_trait, trace
from ..shapes.observed import Observed
from .tracer import Cut, Step, varying

_CONVS = ("Conv", "ConvTranspose")


class Rescaling:
    """The channels of a net in sets, each of which must be divided by one number.

    Attributes:
        is_free: For each set, whether its number may be other than 1.
    """

    def __init__(self, net: Net, seen: Observed, fixed: Collection[str], untouched: Collection[int]) -> None:
        """The `fixed` values keep their size, and the nodes whose keys are `untouched` keep their weights."""
        self._net = net
        self._seen = seen
        self._untouched = untouched
        self._trace = trace(net, seen, find_layers(net, seen))
        self._steps = {step.value: step for step in self._trace.steps if isinstance(step, Step)}
        self._frozen = [labels for labels, _ in self._trace.frozen]
        self._severed: list[tuple[Array, Array]] = []  # ties of the tracer that a scale does not follow
        self._layers: list[Layer] = []
        self._per_channel: list[tuple[ChannelWeights, Step]] = []
        self._addends: list[Cut] = []

        self._freeze(name for name in self._trace.labels if name in fixed or net.held(name) or not net.source(name))
        tails = {key for layer in self._trace.layers.values() for key in layer.tail}
        for node in net.nodes.values():
            if node.key in self._trace.layers:
                self._visit_layer(node, self._trace.layers[node.key])
            elif node.key not in tails and not self._passes_scales(node):
                self._freeze((*node.reads, *node.outputs))

        count, self._set_of = self._connect()
        self.is_free = np.ones(count, bool)
        for labels in self._frozen:
            self.is_free[self._set_of[labels]] = False

    def sets(self, name: str, axis: int) -> Array | None:
        """Return the set of each channel along one axis of a value, or None if its channels are not known to lie so."""
        labels = self._trace.labels.get(name)
        if labels is None or varying(labels) != [axis % labels.ndim]:
            return None
        return self._set_of[labels.ravel()]

    def apply(self, net: Net, scales: Array) -> None:
        """Divide each free set by its entry in `scales`, by editing the weights of `net`, a copy of the traced net."""
        by_label = np.where(self.is_free, scales, 1.0)[self._set_of]
        for layer in self._layers:
            written = by_label[self._trace.rows[layer.key]]
            columns = self._trace.columns.get(layer.key)
            read = np.ones(layer.inputs) if columns is None else by_label[columns]
            if (written != 1).any() or (read != 1).any():
                table, bias = layer.read(net)
                factors = (read / written[:, None]).astype(table.dtype)
                layer.write(net, table * factors[:, :, None], bias / written, exact=True)
        for weights, step in self._per_channel:
            written = by_label[step.labels.ravel()]
            read = by_label[step.sources[0].ravel()]
            if (written != 1).any() or (read != 1).any():
                weight, bias = weights.read(net)
                weights.write(net, weight * (read / written)[:, None], bias / written)
        for cut in self._addends:
            if (by_label[cut.labels] != 1).any():
                addend = net.array(net.nodes[cut.key].inputs[cut.index])
                net.put(cut.key, cut.index, (addend / by_label[cut.labels]).astype(addend.dtype))

    def _freeze(self, names: Iterable[str]) -> None:
        self._frozen += [self._trace.labels[name] for name in names if name in self._trace.labels]

    def _visit_layer(self, node: Node, layer: Layer) -> None:
        """A weight that another node reads too would have to be copied, so its layer stays as it is."""
        is_shared = len(self._trace.users[layer.weight_name(self._net)]) > 1
        is_untouched = any(key in self._untouched for key in (node.key, *layer.tail))
        if node.op in ("MatMul", *_CONVS) and not is_shared and not is_untouched:
            self._layers.append(layer)
        else:
            self._frozen.append(self._trace.rows[layer.key])
            self._freeze((*node.reads, *node.outputs))

    def _passes_scales(self, node: Node) -> bool:
        """Tell whether the scales of a node's inputs and outputs may be other than 1, and note what that takes."""
        labels = self._trace.labels
        step = self._steps.get(node.outputs[0])
        if has_trait(node, Trait.READS_SHAPE):
            return True
        if node.op == "Concat":
            return node.outputs[0] in labels and any(name in labels for name in node.inputs)
        if step is None:
            return False
        weights = ChannelWeights.of(self._net, node)
        if weights or node.op in _CONVS:
            return weights is not None and self._takes_scales(node, weights, step)
        if node.op in ("Add", "Sub", "Sum"):
            return self._sums_scales(node, step)
        if node.op == "Mul" and step.kind == "product":
            return self._gates_scales(node, step)
        kinds = {self._steps[name].kind if name in self._steps else None for name in node.outputs if name}
        return kinds <= {"linear", "homogeneous"}

    def _takes_scales(self, node: Node, weights: ChannelWeights, step: Step) -> bool:
        """A node with weights for each channel takes the scale of its output into those."""
        if node.key in self._untouched or varying(step.labels) != [weights.axis % step.labels.ndim]:
            return False
        self._per_channel.append((weights, step))
        self._severed += [(source, step.labels) for source in step.sources]
        if node.op not in _CONVS:
            self._frozen += step.sources
            self._freeze((*node.reads, *node.outputs[1:]))
        return True

    def _sums_scales(self, node: Node, step: Step) -> bool:
        """All the terms of a sum need one scale. A constant can be given it, unless that would make it larger."""
        constant = {cut.index for cut in step.cuts}
        if not all(name in self._trace.labels or index in constant for index, name in enumerate(node.inputs)):
            return False
        for cut in step.cuts:
            shape = self._seen.shape[node.inputs[cut.index]]
            if prod(np.broadcast_shapes(shape, cut.labels.shape)) > max(prod(shape), cut.labels.size):
                return False
        self._addends += step.cuts
        return True

    def _gates_scales(self, node: Node, step: Step) -> bool:
        """A product keeps the scale of its larger factor if the other, the gate, stays as it is."""
        if np.isin(step.sources[0], step.sources[1]).any():
            return False
        sizes = [prod(self._seen.shape[name]) for name in node.inputs]
        gate = step.sources[0 if sizes[0] < sizes[1] else 1]
        self._frozen.append(gate)
        self._severed.append((gate, step.labels))
        return True

    def _connect(self) -> tuple[int, Array]:
        """Return the number of sets, and the set of each label."""
        size = self._trace.count + 1  # never 0

        def codes(pairs: Iterable[tuple[Array, Array]]) -> Array:
            return np.concatenate([np.zeros(0, int), *((start * size + end).ravel() for start, end in pairs)])

        starts, ends = np.divmod(np.setdiff1d(codes(self._trace.ties), codes(self._severed)), size)
        links = coo_array((np.ones(len(starts), bool), (starts, ends)), shape=(size, size))
        return connected_components(links, directed=False)
