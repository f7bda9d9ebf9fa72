"""Dropping and adding nodes: keys stay, and none is given out twice."""

from helpers import assert_equivalent, dense
from onnx import helper

from onnx_merge.graph.core.export import commit_edits, export
from onnx_merge.io.load import load


def without_identity():
    """Return a model, its net, and a copy of the net from which an Identity has been dropped."""
    model = dense("i = Identity(h) a = Relu(i)")
    net = load(model).net
    edited = net.copy()
    edited.rewire(net.producer["a"], 0, "h")
    edited.drop_node(net.producer["i"])
    return model, net, edited


def test_dropping_a_node_leaves_the_other_keys_and_other_copies_alone():
    model, net, edited = without_identity()
    assert edited.producer == {name: key for name, key in net.producer.items() if name != "i"}
    assert (net.source("i").op, edited.source("i")) == ("Identity", None)
    assert_equivalent(model, export(edited).whole())


def test_new_nodes_take_keys_that_were_never_used():
    _, net, edited = without_identity()
    dropped = edited.append(helper.make_node("Neg", ["h"], ["negated"]))
    edited.drop_node(dropped)
    edited.absorb([helper.make_node("Abs", ["h"], ["size"])], {})
    keys = [
        dropped,
        edited.producer["size"],
        edited.producer[edited.add_node("Neg", ["h"], "h")],
        edited.insert_after(edited.producer["a"], "Add", "b1"),
    ]
    assert len(set(keys)) == 4
    assert net.nodes.keys().isdisjoint(keys)


def test_an_output_that_another_node_took_over_survives_the_drop():
    net = load(dense()).net
    relu = net.producer["a"]
    tanh = net.append(helper.make_node("Tanh", ["h"], ["a"]))
    net.drop_node(relu)
    assert net.source("a").key == tanh


def test_committing_edits_changes_neither_the_model_nor_the_keys():
    _, net, edited = without_identity()
    edited.put(net.producer["h"], 1, 2 * net.array("w1"))
    committed = commit_edits(edited)
    assert committed.producer == edited.producer
    assert committed.source("h").inputs == ("x", "w1", "b1")
    assert export(committed).whole() == export(edited).whole()
