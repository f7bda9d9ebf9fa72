"""A whole move in thirty lines, as `docs/architecture.md` describes one: it turns a Softplus into a cheaper Relu."""

from dataclasses import replace

import numpy as np
from helpers import build, normal
from moves import done, ops, planned
from onnx import helper

from onnx_merge.costs.offers import Added, Offer
from onnx_merge.graph.units.student import Action
from onnx_merge.passes.move import Move
from onnx_merge.planning import moves, reduction


class Rectify(Move):
    """Has one offer for each Softplus, with the sizes 0 (a Relu) and 1 (as it is)."""

    name = "rectify"

    def __init__(self, structure, latency):
        self._nodes = [node for node in structure.net.nodes.values() if node.op == "Softplus"]
        self.offers = []
        for node in self._nodes:
            relu = Added(replace(latency.operation(node.key), op="Relu"), count=np.array([1, 0]))
            self.offers.append(Offer(np.array([0, 1]), work_left={node.key: np.array([0.0, 1.0])}, added=[relu]))

    def predict(self, stats):
        for node, offer in zip(self._nodes, self.offers):
            net = stats.net.copy()
            net.set_node(node.key, helper.make_node("Relu", node.inputs, node.outputs))
            offer.loss = np.array([stats.loss(net), 0])
        return []

    def rewrite(self, student, sizes, teacher):
        for node, size in zip(self._nodes, sizes):
            if size == 0:
                student.net.set_node(node.key, helper.make_node("Relu", node.inputs, node.outputs))
                student.sources.add(node.outputs[0])
                student.actions.append(Action(self.name, node.outputs[0], "a Relu"))


def test_the_planner_takes_it_where_it_loses_little(monkeypatch):
    def available_moves(model, widths, options, any_speed):
        usual = moves.available_moves(model, widths, options, any_speed).moves
        return moves.Moves(model, widths, [*usual, Rectify(model.structure, model.latency)], model.latency)

    monkeypatch.setattr(reduction, "available_moves", available_moves)
    # `a` is so large that its Softplus is a Relu already. `b` lies where the two differ most.
    body = "g = MatMul(x, u) a = Softplus(g) h = MatMul(a, v) b = Softplus(h) y = MatMul(b, w)"
    weights = {"u": 100 * normal(8, 64), "v": normal(64, 64) / 3000, "w": (64, 4)}
    model = build("(float[N,8] x) => (float[N,4] y)", body, **weights)
    result = planned(model, normal(300, 8), max_error=0.02, moves="blocks")
    assert done(result) == [("rectify", "a")]
    assert ops(result.model).count("Softplus") == 1
