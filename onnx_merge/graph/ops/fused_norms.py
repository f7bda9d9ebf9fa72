"""onnxruntime's layer normalisations of a sum."""

from onnx import helper

from ..core.net import Node
from ..units.tracer import Tracer
from .indexing import gather_gradient
from .normalising import layer_norm_gradient
from .tape import Tape

EMBEDDINGS = {0: 2, 8: 3, 1: 4}  # of EmbedLayerNormalization: an input of ids -> the table that it indexes


def skip_units(t: Tracer, node: Node) -> None:
    t.refuse(node, f"{node} normalises across its units")


def embed_gradient(t: Tape, node: Node, g: str, index: int) -> str:
    """EmbedLayerNormalization, as the Gathers and the normalisation that it stands for."""
    shape, lookups = t.shape[node.outputs[0]], {}
    for at, table in ((at, table) for at, table in EMBEDDINGS.items() if node.input(table)):
        ids = t.Expand(node.input(at) or list(range(shape[1])), list(shape[:2]))
        t.shape[ids] = shape[:2]
        lookups[table] = Node(0, helper.make_node("Gather", [node.inputs[table], ids], []))
    t.shape[total := t.Sum(*(t.Gather(*lookup.inputs) for lookup in lookups.values()))] = shape
    norm = helper.make_node(
        "LayerNormalization", [total, *node.inputs[5:7]], [], epsilon=node.attrs.get("epsilon", 1e-12)
    )
    g = layer_norm_gradient(t, Node(0, norm), g, max(index - 4, 0))
    if index not in lookups:
        return g
    g = t.Sum(g, *(t.gradient(name) for name in node.outputs[2:] if name in t.shares))
    return gather_gradient(t, lookups[index], g, 0)
