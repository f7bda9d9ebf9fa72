"""Text becomes the ids, mask and token types that the model declares."""

import csv
import json

import numpy as np
import pytest
from helpers import build
from hypothesis import given, settings
from hypothesis import strategies as st

from onnx_merge import DataError, UsageError
from onnx_merge.analysis.model import analyse
from onnx_merge.data.readers.positions import numbered
from onnx_merge.data.readers.read import read
from onnx_merge.graph.core.inputs import Input
from onnx_merge.io.load import load
from onnx_merge.options import Options
from onnx_merge.runtime.engine import Engine

VOCABULARY = {word: at for at, word in enumerate(["?", "[CLS]", "[SEP]", "[PAD]", "a", "b", "c"])}
TOKENIZER = {
    "version": "1.0",
    "added_tokens": [],
    "pre_tokenizer": {"type": "WhitespaceSplit"},
    "post_processor": {"type": "BertProcessing", "cls": ["[CLS]", 1], "sep": ["[SEP]", 2]},
    "model": {"type": "WordLevel", "vocab": VOCABULARY, "unk_token": "?"},
}
TEXTS, IDS = ["a b", "c", "b a c"], [[1, 4, 5, 2, 3], [1, 6, 2, 3, 3], [1, 5, 4, 6, 2]]


def bert(dims=(None, None), shape=None):
    kinds = {"input_ids": np.int32, "attention_mask": np.float32, "token_type_ids": np.int64}
    return [Input(name, np.dtype(kind), dims, shape) for name, kind in kinds.items()]


def place(folder):
    (folder / "tokenizer.json").write_text(json.dumps(TOKENIZER))
    return folder


@pytest.fixture
def home(tmp_path):
    return place(tmp_path)


def drawn(home, data, inputs=None, **options):
    """`data` may be a file's name and content."""
    if isinstance(data, tuple):
        (home / data[0]).write_text(data[1])
        data = home / data[0]
    return read(Options(data=data, **options), inputs or bert(), np.random.default_rng(0), home)


def ordered(samples):
    return samples[np.argsort(samples.numbers)]


def ids(samples):
    return ordered(samples).feed()["input_ids"].tolist()


@pytest.mark.parametrize(
    "data",
    [
        TEXTS,
        np.array(TEXTS, object),
        ("x.txt", "a b\n\nc\nb a c"),
        ("x.csv", "Text\na b\nc\nb a c\n"),
        ("x.tsv", "a b \t0\nc\t1\nb a c\t0\n"),
        ("x.csv", 'Reviews;;\nid;remark;mood\n1;"a\nb";very good\n2;c;very good\n;;\n3;b a c;very good\n'),
    ],
)
def test_the_tokenizer_beside_the_model(home, data):
    samples = drawn(home, data)
    assert ids(samples) == IDS
    assert samples.used == [f"'{home / 'tokenizer.json'}' (the tokenizer)"]
    feed = samples.feed()
    assert [x.dtype for x in feed.values()] == [spec.dtype for spec in bert()]
    np.testing.assert_array_equal(feed["attention_mask"], feed["input_ids"] != 3)


def test_other_places_for_the_tokenizer(home):
    for name in ("onnx", "other"):
        (home / name).mkdir()
    assert ids(drawn(home / "onnx", TEXTS)) == ids(drawn(home / "other", TEXTS, tokenizer=home)) == IDS
    with pytest.raises(UsageError, match="pass --tokenizer"):
        drawn(home / "other", TEXTS)


def test_ids_and_strings_are_not_tokenised(home):
    samples = drawn(home, ("x.csv", "".join(",".join(map(str, row)) + "\n" for row in IDS)))
    assert (ids(samples), samples.used) == (IDS, [])
    assert ordered(drawn(home, TEXTS, [Input("s", np.dtype(object), (None,))])).feed()["s"].tolist() == TEXTS


def test_pairs(home):
    file = drawn(home, ("x.csv", "One,Two,y\na,b c,0.5\n"), text=["two", "1"], labels="y")
    for samples in (file, drawn(home, [("b c", "a")])):
        assert ids(samples) == [[1, 5, 6, 2, 4, 2]]
        assert samples.feed()["token_type_ids"].tolist() == [[0, 0, 0, 0, 1, 1]]


def test_a_tsv_whose_quotes_are_plain_characters(home):
    assert ids(drawn(home, ("x.tsv", '" a\t0\nb c\t1\nb "\t1\n'))) == [[1, 0, 4, 2], [1, 5, 6, 2], [1, 5, 0, 2]]


@pytest.mark.parametrize(
    ("inputs", "files", "length"),
    [
        (bert(), {}, 512),
        (bert((1, 700)), {}, 700),
        (bert(shape=(1, 9)), {}, 9),
        (bert(), {"tokenizer": TOKENIZER | {"truncation": {"max_length": 7}}, "config": {"n_positions": 5}}, 7),
        (bert(), {"tokenizer_config": {"model_max_length": 1e30}, "config": {"max_position_embeddings": 66}}, 64),
    ],
)
def test_lengths(home, inputs, files, length):
    for name, content in files.items():
        (home / f"{name}.json").write_text(json.dumps(content))
    long, short = ids(drawn(home, ["a " * 800, "b"], inputs))
    assert (long, short) == ([1, *[4] * (length - 2), 2], [1, 5, 2, *[3] * (length - 3)])


LEFT_PADDING = {"padding": {"direction": "Left", "pad_id": 3, "pad_type_id": 0}}
LEFT_CUT = {"truncation": {"direction": "Left", "max_length": 4}}


@pytest.mark.parametrize(
    ("own", "config", "expected"),
    [
        (LEFT_PADDING, {}, [[1, 4, 5, 2], [3, 1, 6, 2]]),
        ({}, {"padding_side": "left"}, [[1, 4, 5, 2], [3, 1, 6, 2]]),
        ({}, {"tokenizer_class": "LlamaTokenizerFast"}, [[1, 4, 5, 2], [3, 1, 6, 2]]),
        (LEFT_CUT, {}, [[1, 5, 6, 2], [1, 6, 2, 3]]),
        ({}, {"truncation_side": "left"}, [[1, 5, 6, 2], [1, 6, 2, 3]]),
        (LEFT_PADDING | LEFT_CUT, {"padding_side": "right", "truncation_side": "right"}, [[1, 4, 5, 2], [1, 6, 2, 3]]),
    ],
)
def test_the_sides_that_are_padded_and_cut(home, own, config, expected):
    (home / "tokenizer.json").write_text(json.dumps(TOKENIZER | own))
    (home / "tokenizer_config.json").write_text(json.dumps(config))
    feed = ordered(drawn(home, ["a b c", "c"], bert((None, 4)))).feed()
    assert feed["input_ids"].tolist() == expected
    np.testing.assert_array_equal(feed["attention_mask"], feed["input_ids"] != 3)


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ({}, [0, 1, 2, 2]),
        ({"padding_side": "left"}, [0, 0, 1, 2]),
        ({"model_type": "roberta"}, [2, 3, 4, 1]),
        ({"model_type": "xlm-roberta", "pad_token_id": 3, "padding_side": "left"}, [3, 4, 5, 6]),
        ({"tokenizer_class": "CamembertTokenizer"}, [2, 3, 4, 1]),
        ({"model_type": "bert", "tokenizer_class": "XLMRobertaTokenizer"}, [0, 1, 2, 2]),
    ],
)
def test_position_ids_start_where_the_model_counts_from(home, config, expected):
    (home / "config.json").write_text(json.dumps(config))
    inputs = numbered([*bert((None, 4)), Input("position_ids", np.dtype(np.int64), (None, 4))], home, None)
    feed = drawn(home, ["c"], inputs).feed()
    assert feed.pop("position_ids").tolist() == [expected]
    assert drawn(home, feed, inputs).feed()["position_ids"].tolist() == [expected]


def test_synthetic_positions_start_there_too(home):
    (home / "config.json").write_text(json.dumps({"model_type": "roberta"}))
    body = "a = Gather(words, input_ids) b = Gather(places, position_ids) y = Add(a, b)"
    signature = "(int64[N,4] input_ids, int64[N,4] position_ids) => (float[N,4,3] y)"
    net = load(build(signature, body, words=(7, 3), places=(8, 3))).net
    assert analyse(net, Engine(), Options(), home).feeds[0]["position_ids"].max() == 5


@pytest.mark.parametrize(
    ("name", "row"),
    [("x.csv", "{text},{n}"), ("x.csv", "{mood};{text}"), ("x.tsv", "{text}\t{mood}"), ("x.csv", "{text}")],
)
@pytest.mark.parametrize(
    ("opening", "closing"), [('"a b', 'a b"'), ('"a b', 'a" b'), ('"a b', '"a b'), ('"a b', "a b")]
)
def test_stray_quotes_swallow_no_lines(home, name, row, opening, closing):
    texts = ["a b"] * 5 + [opening] + ["b c"] * 9 + [closing] + ["a b"] * 4
    rows = [row.format(text=text, n=at % 2, mood=["good", "bad"][at % 2]) for at, text in enumerate(texts)]
    header = row.format(text="text", n="label", mood="label")
    found = ids(drawn(home, (name, "\n".join([header, *rows]))))
    assert len(found) == 20
    assert found[6:15] == [[1, 5, 6, 2]] * 9


def test_a_long_quoted_text_spans_lines(home):
    text = "a b, c\nb a\n\nc, a, b\nb b\nc c"
    samples = drawn(home, ("x.csv", f'text,label\na b,0\n"{text}",1\nb c,0\n'), labels="label")
    assert samples.labels[np.argsort(samples.numbers)].tolist() == [0, 1, 0]


def test_a_text_may_have_any_length(home):
    samples = drawn(home, ("x.csv", f'text,label\n"{"a " * 70_000}",1\nb c,0\n'), bert((None, 4)), labels="label")
    assert ids(samples) == [[1, 4, 4, 2], [1, 5, 6, 2]]


def test_texts_get_their_labels_by_id(home):
    (home / "y.csv").write_text("id,label\nq3,2\nq1,0\nq2,1\n")
    samples = drawn(home, ("x.csv", "id,text\nq1,a b\nq2,b c\nq3,c a\n"), labels=home / "y.csv")
    assert samples.labels.tolist() == samples.numbers


def test_no_mask_no_padding(home):
    samples = ordered(drawn(home, TEXTS, bert()[:1]))
    assert [ids(samples[at : at + 1])[0] for at in range(3)] == [[x for x in row if x != 3] for row in IDS]


def test_a_fixed_batch(home):
    samples = drawn(home, TEXTS, bert((2, 5)), labels=[7, 8, 9])
    assert (ids(samples), samples.labels.tolist()) == (IDS[:2], [[7, 8]])


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        (("x.csv", "a b,b c,1\nc a,a a,2\n"), {}, r"several columns .* --text.* 1 \('a b'"),
        (("x.csv", "text,y\na b,1\n"), {"text": ["body"]}, "no column; the columns are 'text', 'y'"),
        (("x.csv", "text,y\na b,1\n,2\nc a,1\n"), {}, "line 3 has no text"),
        (("x.csv", "text,y\na, b,1\nb c,0\nc a,1\nb b,1\n"), {}, "line 2 has 3 values"),
        (["a", None], {}, "row 2 of the data is None"),
        (TEXTS, {"tokenizer": "absent.json"}, "cannot read 'absent.json'"),
        (np.array(IDS), {"tokenizer": "any.json"}, "a list of strings"),
    ],
)
def test_bad_text(home, data, options, message):
    with pytest.raises((DataError, UsageError), match=message):
        drawn(home, data, **options)


@settings(max_examples=50, derandomize=True, deadline=None, database=None)
@given(
    texts=st.lists(st.lists(st.sampled_from([*'abc,;|"', "\n", "1"]), max_size=5), min_size=1, max_size=6),
    separator=st.sampled_from(",;\t"),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    limit=st.integers(1, 6),
)
def test_what_a_csv_writer_saves_is_read_back(tmp_path_factory, texts, separator, quoting, limit):
    home = place(tmp_path_factory.mktemp("text"))
    with (home / "x.csv").open("w", encoding="utf-8-sig", newline="") as file:
        rows = [(" ".join(["a", *words]), at) for at, words in enumerate(texts)]
        csv.writer(file, delimiter=separator, quoting=quoting).writerows([("Sentence", "Label"), *rows])
    samples = drawn(home, home / "x.csv", labels="label", tokenizer=home, samples=limit)
    assert (len(samples), samples.found) == (min(limit, len(texts)), len(texts))
    for row, at in zip(samples.feed()["input_ids"], samples.labels):
        assert row[row != 3].tolist() == [1, 4, *(VOCABULARY.get(word, 0) for word in texts[at] if word != "\n"), 2]
