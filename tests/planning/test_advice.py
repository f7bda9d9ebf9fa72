"""What a refusal advises, and the order in which candidates face a limit."""

import re
from types import SimpleNamespace

import pytest
from tasks import FRESH, X, curves, fitted

from onnx_merge import GateError, compress
from onnx_merge.quality.evaluator import Evaluator, LossLimits

MODEL = fitted(curves(FRESH, 3))
QUICK = {"effort": "quick", "threads": 1}


@pytest.mark.parametrize("data", [X, None], ids=["real", "synthetic"])
@pytest.mark.parametrize(("option", "share"), [("retention", 0.05), ("macs", 0.05), ("sparsity", 0.7)])
def test_a_milder_target_that_is_named_passes(option, share, data):
    with pytest.raises(GateError, match=f"--{option}") as refusal:
        compress(MODEL, data=data, **{option: share}, **QUICK)
    milder = float(re.search(rf"--{option} (\S+) is likely to pass", str(refusal.value))[1])
    assert not compress(MODEL, data=data, **{option: milder}, **QUICK).report.lossless


def test_a_refusal_names_the_moves_that_were_left_out():
    with pytest.raises(GateError, match="allow more --moves"):
        compress(MODEL, macs=0.05, moves="narrow", data=X, **QUICK)


@pytest.mark.parametrize(
    ("refused", "chosen", "tried"), [("", "a", "cba"), ("a", "b", "cba"), ("b", "c", "cb"), ("c", "c", "c")]
)
def test_against_a_limit_a_bolder_candidate_is_tried_only_after_the_milder_has_passed(refused, chosen, tried):
    seen = []

    def verdict(net):
        seen.append(net)
        return SimpleNamespace(refusal=net in refused)

    evaluator = SimpleNamespace(_limits=LossLimits(max_drop=1), verdict=verdict)
    result, _ = Evaluator.choose(evaluator, [SimpleNamespace(final=name) for name in "abc"])
    assert (result.final, "".join(seen)) == (chosen, tried)


@pytest.mark.parametrize("method", ["m-av", "l2", "random"])
def test_the_papers_methods_take_int8_without_data(method):
    wide = {"retention": 0.75, "method": method, "quantize": True, "max_error": float("inf")}
    assert any(action.move == "int8" for action in compress(MODEL, **wide, **QUICK).report.moves)
