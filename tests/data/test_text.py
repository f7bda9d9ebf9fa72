"""Text becomes the ids, mask and token types that the model declares."""

import csv
import json

import numpy as np
import pytest
from helpers import build
from hypothesis import given, settings
from hypothesis import strategies as st

from onnx_merge import DataError, UsageError
from onnx_merge.data.readers.positions import numbered
from onnx_merge.data.readers.read import read
from onnx_merge.graph.core.inputs import Input
from onnx_merge.io.load import load
from onnx_merge.options import DataOptions, Options
from onnx_merge.runtime.engine import Engine
from onnx_merge.tracing import analyse

VOCABULARY = {word: at for at, word in enumerate(["?", "[CLS]", "[SEP]", "[PAD]", "a", "b", "c"])}
TOKENIZER = {
    "version": "1.0",
    "added_tokens": [],
    "pre_tokenizer": {"type": "WhitespaceSplit"},
    "post_processor": {"type": "BertProcessing", "cls": ["[CLS]", 1], "sep": ["[SEP]", 2]},
    "model": {"type": "WordLevel", "vocab": VOCABULARY, "unk_token": "?"},
}
TEXTS = ["a b", "c", "b a c"]
IDS = [[1, 4, 5, 2, 3], [1, 6, 2, 3, 3], [1, 5, 4, 6, 2]]


def bert(dims=(None, None), shape=None):
    """Return the three inputs of a BERT model, each of another type."""
    kinds = {"input_ids": np.int32, "attention_mask": np.float32, "token_type_ids": np.int64}
    return [Input(name, np.dtype(kind), dims, shape) for name, kind in kinds.items()]


def with_tokenizer(folder):
    """Write the tokenizer into `folder`, and return that."""
    (folder / "tokenizer.json").write_text(json.dumps(TOKENIZER))
    return folder


@pytest.fixture
def model_folder(tmp_path):
    return with_tokenizer(tmp_path)


def drawn(model_folder, data, inputs=None, **options):
    """Return the samples of `data`, which may be a tuple of a file's name and content."""
    if isinstance(data, tuple):
        name, content = data
        data = model_folder / name
        data.write_text(content)
    return read(DataOptions(data=data, **options), inputs or bert(), np.random.default_rng(0), model_folder)


def ordered(samples):
    return samples[np.argsort(samples.numbers)]


def ids(samples):
    """Return the token ids of the samples, in the data's order."""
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
def test_the_tokenizer_in_the_folder_of_the_model(model_folder, data):
    samples = drawn(model_folder, data)
    assert ids(samples) == IDS
    assert samples.used == [f"'{model_folder / 'tokenizer.json'}' (the tokenizer)"]
    feed = samples.feed()
    assert [x.dtype for x in feed.values()] == [spec.dtype for spec in bert()]
    np.testing.assert_array_equal(feed["attention_mask"], feed["input_ids"] != 3)


def test_other_places_for_the_tokenizer(model_folder):
    for name in ("onnx", "other"):
        (model_folder / name).mkdir()
    assert (
        ids(drawn(model_folder / "onnx", TEXTS))
        == ids(drawn(model_folder / "other", TEXTS, tokenizer=model_folder))
        == IDS
    )
    with pytest.raises(UsageError, match="pass --tokenizer"):
        drawn(model_folder / "other", TEXTS)


def test_ids_and_strings_are_not_tokenised(model_folder):
    samples = drawn(model_folder, ("x.csv", "".join(",".join(map(str, row)) + "\n" for row in IDS)))
    assert (ids(samples), samples.used) == (IDS, [])
    assert ordered(drawn(model_folder, TEXTS, [Input("s", np.dtype(object), (None,))])).feed()["s"].tolist() == TEXTS


def test_pairs(model_folder):
    file = drawn(model_folder, ("x.csv", "One,Two,y\na,b c,0.5\n"), text=["two", "1"], labels="y")
    for samples in (file, drawn(model_folder, [("b c", "a")])):
        assert ids(samples) == [[1, 5, 6, 2, 4, 2]]
        assert samples.feed()["token_type_ids"].tolist() == [[0, 0, 0, 0, 1, 1]]


def test_a_tsv_whose_quotes_are_plain_characters(model_folder):
    assert ids(drawn(model_folder, ("x.tsv", '" a\t0\nb c\t1\nb "\t1\n'))) == [[1, 0, 4, 2], [1, 5, 6, 2], [1, 5, 0, 2]]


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
def test_lengths(model_folder, inputs, files, length):
    for name, content in files.items():
        (model_folder / f"{name}.json").write_text(json.dumps(content))
    long, short = ids(drawn(model_folder, ["a " * 800, "b"], inputs))
    assert long == [1] + [4] * (length - 2) + [2]
    assert short == [1, 5, 2] + [3] * (length - 3)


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
def test_the_sides_that_are_padded_and_cut(model_folder, own, config, expected):
    (model_folder / "tokenizer.json").write_text(json.dumps(TOKENIZER | own))
    (model_folder / "tokenizer_config.json").write_text(json.dumps(config))
    feed = ordered(drawn(model_folder, ["a b c", "c"], bert((None, 4)))).feed()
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
def test_position_ids_start_where_the_model_counts_from(model_folder, config, expected):
    (model_folder / "config.json").write_text(json.dumps(config))
    inputs = numbered([*bert((None, 4)), Input("position_ids", np.dtype(np.int64), (None, 4))], model_folder, None)
    feed = drawn(model_folder, ["c"], inputs).feed()
    assert feed.pop("position_ids").tolist() == [expected]
    assert drawn(model_folder, feed, inputs).feed()["position_ids"].tolist() == [expected]


def test_synthetic_positions_start_there_too(model_folder):
    (model_folder / "config.json").write_text(json.dumps({"model_type": "roberta"}))
    body = "a = Gather(words, input_ids) b = Gather(places, position_ids) y = Add(a, b)"
    signature = "(int64[N,4] input_ids, int64[N,4] position_ids) => (float[N,4,3] y)"
    net = load(build(signature, body, words=(7, 3), places=(8, 3))).net
    assert analyse(net, Engine(), Options(), model_folder).feeds[0]["position_ids"].max() == 5


@pytest.mark.parametrize(
    ("name", "row"),
    [("x.csv", "{text},{n}"), ("x.csv", "{mood};{text}"), ("x.tsv", "{text}\t{mood}"), ("x.csv", "{text}")],
)
@pytest.mark.parametrize(
    ("opening", "closing"), [('"a b', 'a b"'), ('"a b', 'a" b'), ('"a b', '"a b'), ('"a b', "a b")]
)
def test_stray_quotes_swallow_no_lines(model_folder, name, row, opening, closing):
    texts = ["a b"] * 5 + [opening] + ["b c"] * 9 + [closing] + ["a b"] * 4
    rows = [row.format(text=text, n=at % 2, mood=["good", "bad"][at % 2]) for at, text in enumerate(texts)]
    header = row.format(text="text", n="label", mood="label")
    found = ids(drawn(model_folder, (name, "\n".join([header, *rows]))))
    assert len(found) == 20
    assert found[6:15] == [[1, 5, 6, 2]] * 9


def test_a_long_quoted_text_spans_lines(model_folder):
    text = "a b, c\nb a\n\nc, a, b\nb b\nc c"
    samples = drawn(model_folder, ("x.csv", f'text,label\na b,0\n"{text}",1\nb c,0\n'), labels="label")
    assert samples.labels[np.argsort(samples.numbers)].tolist() == [0, 1, 0]


def test_a_text_may_have_any_length(model_folder):
    samples = drawn(
        model_folder, ("x.csv", f'text,label\n"{"a " * 70_000}",1\nb c,0\n'), bert((None, 4)), labels="label"
    )
    assert ids(samples) == [[1, 4, 4, 2], [1, 5, 6, 2]]


def test_texts_get_their_labels_by_id(model_folder):
    (model_folder / "y.csv").write_text("id,label\nq3,2\nq1,0\nq2,1\n")
    samples = drawn(model_folder, ("x.csv", "id,text\nq1,a b\nq2,b c\nq3,c a\n"), labels=model_folder / "y.csv")
    assert samples.labels.tolist() == samples.numbers


def test_no_mask_no_padding(model_folder):
    samples = ordered(drawn(model_folder, TEXTS, bert()[:1]))
    for index, padded in enumerate(IDS):
        unpadded = [token for token in padded if token != VOCABULARY["[PAD]"]]
        assert ids(samples[index : index + 1]) == [unpadded]


def test_a_fixed_batch(model_folder):
    samples = drawn(model_folder, TEXTS, bert((2, 5)), labels=[7, 8, 9])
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
def test_bad_text(model_folder, data, options, message):
    with pytest.raises((DataError, UsageError), match=message):
        drawn(model_folder, data, **options)


@settings(max_examples=50, derandomize=True, deadline=None, database=None)
@given(
    texts=st.lists(st.lists(st.sampled_from([*'abc,;|"', "\n", "1"]), max_size=5), min_size=1, max_size=6),
    separator=st.sampled_from(",;\t"),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    limit=st.integers(1, 6),
)
def test_what_a_csv_writer_saves_is_read_back(tmp_path_factory, texts, separator, quoting, limit):
    model_folder = with_tokenizer(tmp_path_factory.mktemp("text"))
    with (model_folder / "x.csv").open("w", encoding="utf-8-sig", newline="") as file:
        rows = [(" ".join(["a", *words]), at) for at, words in enumerate(texts)]
        csv.writer(file, delimiter=separator, quoting=quoting).writerows([("Sentence", "Label"), *rows])
    samples = drawn(model_folder, model_folder / "x.csv", labels="label", tokenizer=model_folder, samples=limit)
    assert (len(samples), samples.found) == (min(limit, len(texts)), len(texts))
    for row, at in zip(samples.feed()["input_ids"], samples.labels):
        words = [word for word in texts[at] if word != "\n"]
        expected = [VOCABULARY.get(word, 0) for word in ["[CLS]", "a", *words, "[SEP]"]]
        assert row[row != VOCABULARY["[PAD]"]].tolist() == expected
