"""Makes predicted losses comparable, by measuring the first-order effect of one trial change for each.

K-FAC treats positions as independent, but errors that agree across an image add up in its pooled output.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from ..arrays import Array, Lazy
from ..graph.layers import Layer
from ..graph.net import Net
from ..methods import allocate, windows
from ..recovery.fisher import gradients
from ..recovery.loss import Fitting
from ..runtime.rows import input_rows, token_weights
from ..settings import SETTINGS


@dataclass(frozen=True)
class Change:
    predicted: float
    kind: str  # only changes of one kind are a measure for each other
    edits: Mapping[Layer, tuple[Lazy, Array]]  # the change of each layer's flat weights, and of its bias

    @property
    def last(self) -> int:
        return max(layer.key for layer in self.edits)


def scales(fitting: Fitting, net: Net, keys: Sequence[int], changes: Sequence[Change]) -> Array:
    """For each change, the factor from its predicted loss to the true one. `keys` are those of all layers."""
    result, runner = np.ones(len(changes)), fitting.runner
    if len(changes) < 2:
        return result
    batches = runner.batches(fitting.samples[-fitting.probes :], runner.backward_size, trim=True)
    effects = [np.zeros((len(changes), batch.size)) for batch in batches]
    layers = dict.fromkeys(layer for change in changes for layer in change.edits)
    for number, layer, g, values in gradients(fitting, net, layers, batches, "scaling"):
        x, rows = input_rows(layer, values[layer.input], g.shape, None), windows.rows(g, layer.kernel.out_axis)
        for at, (weights, bias) in ((at, c.edits[layer]) for at, c in enumerate(changes) if layer in c.edits):
            products = np.einsum("ij,ij->i", x.reshape(len(x), -1) @ weights.read().T + bias, rows)
            by_sample = np.array_split(products * token_weights(layer, g, values), batches[number].size)
            effects[number][at] += [part.sum() for part in by_sample]
    for kind in {change.kind for change in changes}:
        alike = sorted(
            (at for at, change in enumerate(changes) if change.kind == kind), key=lambda at: changes[at].last
        )
        result[alike] = allocate.scales([changes[at].predicted for at in alike], np.hstack(effects)[alike])
    later = [(len(keys) - 1 - keys.index(c.last)) * any(x.kernel.window.size for x in c.edits) for c in changes]
    return result * np.exp(-np.array(later) * SETTINGS.repair_per_layer * min(1, 20 / len(keys)))
