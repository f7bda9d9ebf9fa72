"""Finds the values that a normalisation keeps in range, however large or long the model's input is."""

from ...graph.core.net import Net, Node
from ...graph.ops import Trait, op_types
from ...graph.shapes.observed import Observed
from .nans import is_mild
from .weights import has_kernel

_NORMS = op_types(Trait.LAYER_NORM)
# These give only elements of their inputs. The other ops that copy may not: a Cast can overflow, and a Dropout scale.
_MOVES = op_types(Trait.REGROUPS | Trait.TRANSPOSES | Trait.PICKS) | {"Identity", "Concat"}


def normalised_values(net: Net, seen: Observed) -> set[str]:
    """Return the outputs of layer and RMS norms, and what layers, activations and attention make of those alone."""
    bounded: set[str] = set()
    probabilities: set[str] = set()  # outputs of a Softmax: a product with them is an average
    for node in net.ordered():
        inputs = [name for name in node.reads if seen.is_float(name) and not net.constant(name)]
        moves = not node.domain and node.op in _MOVES
        averages = node.op == "MatMul" and node.inputs[0] in probabilities and node.inputs[1] in bounded
        passes_probabilities = (moves or node.op in ("Cast", "Where")) and probabilities.issuperset(inputs)
        if averages or node.op in _NORMS or _divides_by_deviation(net, seen, node):
            bounded.add(node.outputs[0])
        elif node.op == "Softmax" or (inputs and passes_probabilities):
            probabilities.update(node.outputs)
        elif inputs and bounded.issuperset(inputs) and (moves or _keeps_bounds(net, node)):
            bounded.update(node.outputs)
    return bounded


def _keeps_bounds(net: Net, node: Node) -> bool:
    """Whether a node is an activation, a layer, or fused attention, which averages its values."""
    return is_mild(net, node) or has_kernel(net, node) or node.op in ("Attention", "MultiHeadAttention")


def _divides_by_deviation(net: Net, seen: Observed, node: Node) -> bool:
    """Whether a node ends a norm that is written out: it divides rows by the root of a mean over each of them."""
    if node.op != "Div" or net.constant(node.inputs[0]):
        return False
    source = net.source(node.inputs[1])
    if source is None or source.op != "Sqrt":
        return False
    source = net.source(source.inputs[0])
    if source and source.op == "Add":
        source = net.source(source.inputs[0])  # epsilon
    if source is None or source.op != "ReduceMean":
        return False
    return seen.shape[source.outputs[0]] == (*seen.shape[node.outputs[0]][:-1], 1)
