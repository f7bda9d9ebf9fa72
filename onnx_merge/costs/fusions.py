"""Predicts which nodes onnxruntime merges as it loads a model, so that they take no time of their own."""

from collections.abc import Iterator

from ..graph.core.net import Net, Node
from ..graph.shapes.observed import Observed

_FUSED_ACTIVATIONS = ("Relu", "Clip", "LeakyRelu", "HardSigmoid")  # a layer applies these as it writes its output
_WRITTEN_OUT_GELU = ("Add", "Mul", "Mul")  # what follows the Erf
_WRITTEN_OUT_NORM = ("Pow", "ReduceMean", "Add", "Sqrt", "Div", "Mul", "Add")  # what follows the Sub of the mean


class Fusions:
    """The fusions of one net. Nodes are known by their keys."""

    def __init__(self, net: Net, seen: Observed) -> None:
        self.absorbed: set[int] = set()  # the nodes that become a part of another
        self.renamed: dict[int, str] = {}  # the nodes that stand for a whole pattern, with the op that replaces it
        self.int8: set[int] = set()  # the nodes that run on integers
        self._net = net
        self._seen = seen
        self._users = net.users()
        nodes = net.ordered()
        for node in nodes:
            self._find_int8(node)
        for node in nodes:
            if node.key not in self.absorbed:
                self._fuse_from(node)

    def _find_int8(self, node: Node) -> None:
        """An op between DequantizeLinear and QuantizeLinear nodes becomes one integer kernel."""
        readers = self._users.get(node.outputs[0], [])
        if not readers or any(reader.op != "QuantizeLinear" for reader in readers):
            return
        sources = [self._net.source(name) for name in node.reads if self._seen.is_float(name)]
        if sources and all(source and source.op == "DequantizeLinear" for source in sources):
            self.int8.add(node.key)
            self.absorbed.update(reader.key for reader in readers)

    def _fuse_from(self, node: Node) -> None:
        if node.key in self.int8:
            return
        if node.op == "DequantizeLinear":
            readers = self._users.get(node.outputs[0], [])
            if readers and all(reader.key in self.int8 for reader in readers):
                self.absorbed.add(node.key)
        elif node.op == "MatMulInteger":
            self.int8.add(node.key)
            self._absorb_chain(node, ("Cast", "Mul"))
            self._fuse_integer_bias(node)
        elif node.op in ("Conv", "Gemm", "MatMul"):
            self._fuse_layer(node)
        elif node.op == "Erf" and self._absorb_chain(node, _WRITTEN_OUT_GELU):
            self.renamed[node.key] = "Gelu"
            self._absorb_source(node)
        elif node.op == "Sub":
            self._fuse_norm(node)
        elif node.op == "Sigmoid":
            self._fuse_swish(node)

    def _fuse_layer(self, layer: Node) -> None:
        """A layer takes in the constant scales and shifts after it, a residual Add, and then one activation."""
        for node in self._chain(layer):
            computed = [name for name in node.reads if not self._net.constant(name)]
            constant = len(computed) == 1
            if node.key in self.absorbed:
                return
            if layer.op == "Conv":
                is_sum = node.op == "Add" and len({self._seen.shape.get(name) for name in computed}) == 1
                affine = is_sum or (constant and node.op in ("BatchNormalization", "Mul"))
            else:
                affine = constant and node.op == "Add"
            if not affine and node.op not in _FUSED_ACTIVATIONS:
                return
            self.absorbed.add(node.key)
            if not affine:
                return

    def _fuse_integer_bias(self, product: Node) -> None:
        """The Add of a constant joins an integer product if it comes straight after the Cast and the Mul."""
        for node in self._chain(product):
            if node.key not in self.absorbed:
                if node.op == "Add" and any(map(self._net.constant, node.reads)):
                    self.absorbed.add(node.key)
                return

    def _fuse_norm(self, centring: Node) -> None:
        """A layer normalisation that is written out starts by subtracting a mean."""
        readers = self._users.get(centring.outputs[0], [])
        square = next((reader for reader in readers if reader.op == _WRITTEN_OUT_NORM[0]), None)
        if square and self._absorb_chain(square, _WRITTEN_OUT_NORM[1:]):
            self.absorbed.add(square.key)
            self._absorb_source(centring, 1)
            self.renamed[centring.key] = "LayerNormalization"

    def _fuse_swish(self, sigmoid: Node) -> None:
        """`x * Sigmoid(x)` becomes one node."""
        product = next(self._chain(sigmoid), None)
        if product and product.op == "Mul" and sigmoid.inputs[0] in product.inputs:
            self.absorbed.add(product.key)
            self.renamed[sigmoid.key] = "QuickGelu"

    def _absorb_chain(self, start: Node, ops: tuple[str, ...]) -> bool:
        """Absorb the nodes after `start` if they are of these `ops`, and tell whether they were."""
        chain = [node for _, node in zip(ops, self._chain(start))]
        if tuple(node.op for node in chain) != ops:
            return False
        self.absorbed.update(node.key for node in chain)
        return True

    def _absorb_source(self, node: Node, index: int = 0) -> None:
        source = self._net.source(node.inputs[index])
        if source:
            self.absorbed.add(source.key)

    def _chain(self, node: Node) -> Iterator[Node]:
        """Yield the nodes after `node`, for as long as each is the only reader of the one before."""
        while node.outputs[0] not in self._net.outputs:
            readers = self._users.get(node.outputs[0], [])
            if len(readers) != 1:
                return
            node = readers[0]
            yield node
