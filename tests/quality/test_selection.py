"""Lossy runs on models that select the rows which their later layers work on."""

import numpy as np
import pytest
from helpers import change, run, weights
from moves import brief
from selecting import IMAGES, ROWS, experts, texts, two_stage, unpadding

from onnx_merge import compress

QUICK = {"effort": "quick", "max_error": np.inf}
EDITS = [{"retention": 0.75}, {"macs": 0.8}, {"quantize": True}, {"sparsity": 0.1}]


@pytest.fixture(autouse=True)
def untrained():
    with brief():
        yield


@pytest.mark.parametrize("edit", EDITS, ids=str)
@pytest.mark.parametrize("final_nms", [False, True])
def test_the_first_stage_is_compressed_and_the_second_is_judged(edit, final_nms):
    model = two_stage(final_nms)
    result = compress(model, data=IMAGES[:150], **edit, **QUICK)
    assert any("picks the rows" in remark for remark in result.report.remarks)
    assert 0 <= result.report.output_errors["logits"] < 0.5
    counts = {len(run(result.model, {"x": x[None]})[0]) for x in IMAGES[150:200]}
    assert 0 in counts
    assert len(counts) > 2
    if not edit.get("quantize"):
        np.testing.assert_array_equal(weights(result.model)["head1"], weights(model)["head1"])


def test_the_second_stage_is_judged_on_the_originals_boxes():
    """Its error follows that of the features, and not the order in which a candidate happens to list its boxes."""
    mild, harsh = (compress(two_stage(), retention=share, data=IMAGES, **QUICK).report for share in (0.94, 0.1))
    assert 0 < mild.output_errors["logits"] < 0.2
    assert harsh.output_errors["logits"] > 3 * mild.output_errors["logits"]


def test_an_exact_run_reaches_the_second_stage():
    model = change(two_stage(), "head2", np.s_[:56], 0)
    result = compress(model, data=IMAGES[:64])
    assert result.report.lossless
    assert weights(result.model)["head1"].shape == (128, 200)


@pytest.mark.parametrize("edit", EDITS, ids=str)
def test_the_layers_around_routed_experts_are_compressed(edit):
    model = experts()
    result = compress(model, data=ROWS[:400], **edit, **QUICK)
    (old,) = run(model, {"x": ROWS[400:]})
    (new,) = run(result.model, {"x": ROWS[400:]})
    assert 0 < np.linalg.norm(new - old) < 0.4 * np.linalg.norm(old)


@pytest.mark.parametrize("data", [texts(100), None], ids=["real", "synthetic"])
def test_tokens_that_a_mask_selects_are_the_same_in_any_candidate(data):
    model = unpadding()
    result = compress(model, retention=0.75, data=data, **QUICK)
    assert weights(result.model)["up"].shape == (8, 48)
    (old,) = run(model, texts(20))
    (new,) = run(result.model, texts(20))
    assert np.linalg.norm(new - old) < 0.2 * np.linalg.norm(old)
