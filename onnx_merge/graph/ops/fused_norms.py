"""onnxruntime's layer normalisations of a sum: SkipLayerNormalization and EmbedLayerNormalization."""

from onnx import helper

from ..core.net import Node
from ..units.tracer import Tracer
from .indexing import gather_gradient
from .normalising import ORT_EPSILON, layer_norm_gradient
from .tape import Tape

# EmbedLayerNormalization's inputs of word, position and segment ids, each with the input of the table that it indexes.
EMBEDDINGS = {0: 2, 8: 3, 1: 4}
_SCALE = 5
_BIAS = 6


def skip_norm_units(tracer: Tracer, node: Node) -> None:
    """Keep the units that a SkipLayerNormalization reads, since they are a residual stream."""
    tracer.refuse(node, f"{node} normalises across its units")


def embed_norm_gradient(tape: Tape, node: Node, grad: str, index: int) -> str:
    """Differentiate EmbedLayerNormalization, as the Gathers, the sum and the normalisation that it stands for."""
    shape = tape.shape[node.outputs[0]]
    batch, tokens = shape[:2]
    lookups = {}  # by the input index of the table
    for ids_index, table_index in EMBEDDINGS.items():
        if node.input(table_index):
            ids = tape.Expand(node.input(ids_index) or list(range(tokens)), [batch, tokens])
            tape.shape[ids] = (batch, tokens)
            lookups[table_index] = Node(0, helper.make_node("Gather", [node.inputs[table_index], ids], []))
    total = tape.Sum(*(tape.Gather(*lookup.inputs) for lookup in lookups.values()))
    tape.shape[total] = shape

    norm_inputs = [total, *node.inputs[_SCALE : _BIAS + 1]]
    norm = helper.make_node("LayerNormalization", norm_inputs, [], epsilon=node.attrs.get("epsilon", ORT_EPSILON))
    norm_index = index - _SCALE + 1 if index >= _SCALE else 0
    grad = layer_norm_gradient(tape, Node(0, norm), grad, norm_index)
    if index not in lookups:
        return grad
    at_total = tape.add_gradients(grad, node.outputs[2:])  # the op may return the sum too
    return gather_gradient(tape, lookups[index], at_total, 0)
