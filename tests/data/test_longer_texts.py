"""A text model is fitted to longer texts and other words than its samples have, and measured on longer ones."""

import numpy as np
import pytest
from helpers import build
from moves import planned

from onnx_merge.data.synthetic.synthesis import Synthesiser
from onnx_merge.data.synthetic.texts import TextMaker
from onnx_merge.io.load import load
from onnx_merge.options import Options
from onnx_merge.report.text import summary
from onnx_merge.runtime.engine import Engine
from onnx_merge.tracing import analyse

FIRST, SEPARATOR, VOCABULARY = 1, 2, 200
SEEN = 40  # the samples have only the ids below this


def text_model(positions=100, length="T"):
    inputs = ", ".join(f"int64[N,{length}] {name}" for name in ("input_ids", "attention_mask", "token_type_ids"))
    body = """words = Gather(table, input_ids) count = Shape<start=1>(input_ids) places = Slice(positions, zero, count)
        kinds = Gather(segments, token_type_ids) e = Sum(words, places, kinds) h = MatMul(e, w1) a = Relu(h)
        y = MatMul(a, w2)"""
    weights = {"table": (VOCABULARY, 16), "positions": (positions, 16), "segments": (2, 16), "w1": (16, 64)}
    return build(f"({inputs}) => (float[N,{length},16] y)", body, **weights, w2=(64, 16), zero=[0])


def pairs(count=120, length=12):
    rng = np.random.default_rng(0)
    ends = rng.integers(7, length + 1, (count, 1))
    place = np.arange(length)
    ids = np.select(
        [place == 0, (place == 3) | (place == ends - 1)], [FIRST, SEPARATOR], rng.integers(3, SEEN, (count, length))
    )
    mask = (place < ends).astype(np.int64)
    return {"input_ids": ids * mask, "attention_mask": mask, "token_type_ids": (place > 3) * mask}


def maker(model):
    traced = analyse(load(model).net, Engine(), Options(data=pairs()))
    return TextMaker.find(Synthesiser(traced.structure, traced.runner, traced.inputs, None, 0)), traced.real


@pytest.mark.parametrize(
    ("positions", "lengths"), [(100, [25, 50, 100]), (13, [13]), (12, []), (2000, [16, 32, 64, 128, 256, 512])]
)
def test_the_lengths_halve_from_the_limit_of_the_model(positions, lengths):
    texts, real = maker(text_model(positions))
    held_out = texts.for_testing(real)
    assert (held_out.shortest, held_out.longest, list(held_out.longer)) == (7, 12, lengths)


def test_made_texts_keep_their_special_tokens_and_segments():
    texts, real = maker(text_model())
    groups = [group.feed() for group in texts.for_fitting(real).grouped_by_shape()]
    assert [feed["input_ids"].shape[1] for feed in groups] == [12, 25, 50, 100]
    for feed in groups:
        ids, mask = feed["input_ids"], feed["attention_mask"]
        assert (ids[:, 0] == FIRST).all()
        assert (ids[:, 3] == SEPARATOR).all()
        assert (ids[range(len(ids)), mask.sum(1) - 1] == SEPARATOR).all()
        assert (feed["token_type_ids"] == (np.arange(ids.shape[1]) > 3) * mask).all()
        assert not (ids * (1 - mask)).any()
    assert SEEN <= max(feed["input_ids"].max() for feed in groups) < VOCABULARY


def test_a_model_of_fixed_length_gets_no_longer_texts():
    texts, real = maker(text_model(length=12))
    assert not texts.for_testing(real).longer
    assert len(texts.for_fitting(real))


def test_the_report_has_the_lengths_that_were_judged():
    report = planned(text_model(), pairs(), training=1e9, macs=0.8, moves="narrow").report
    assert [each["tokens"] for each in report.to_dict()["text_lengths"]["longer"]] == [25, 50, 100]
    assert all(0 < each.error < 3 * report.error for each in report.text_lengths.longer)
    assert "Those texts have 7 to 12 tokens. On longer ones" in summary(report)
