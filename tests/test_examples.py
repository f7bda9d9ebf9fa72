"""The worked examples run as they are printed, on files like those that they describe."""

import json
import re
import shlex
import signal

import numpy as np
import onnx
import pytest
from click.testing import CliRunner
from helpers import SAMPLES, build, change, normal, run
from PIL import Image

from onnx_merge.cli import main

PAGE = (SAMPLES.parent / "docs" / "examples.md").read_text()
TEST = dict(np.load(SAMPLES / "digits_test.npz"))


@pytest.fixture
def example(tmp_path, monkeypatch):
    """Runs the commands under a heading, and gives what each prints."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(signal, "signal", lambda *_: None)

    def printed(heading):
        section = PAGE.split(f"## {heading}\n")[1].split("\n## ")[0]
        lines = re.findall(r"^onnx-merge (.*)", section, re.MULTILINE)
        results = [CliRunner().invoke(main, shlex.split(line)) for line in lines]
        assert [result.stderr for result in results if result.exit_code] == []
        return [result.stdout for result in results]

    return printed


def test_a_table(example, tmp_path):
    body = "h = Gemm(x, w1, b1) a = Relu(h) z = Gemm(a, w2) y = Sigmoid(z)"
    model = build("(float[N,4] x) => (float[N,1] y)", body, w1=(4, 128), b1=(128,), w2=(128, 1))
    x = normal(3000, 4)
    onnx.save(model, "churn.onnx")
    churned = run(model, {"x": x})[0][:, 0] + 0.05 * normal(3000) > 0.5
    rows = [f"c{at},{','.join(map(str, row))},{'yes' if y else 'no'}" for at, (row, y) in enumerate(zip(x, churned))]
    (tmp_path / "customers.csv").write_text("\n".join(["id,age,spend,calls,months,churned", *rows]))
    (summary,) = example("A table")
    assert re.match(r"Top-1 \d\d\.\d\d -> \d\d\.\d\d on 1,500 held-out samples", summary)
    assert (tmp_path / "small.onnx").stat().st_size < 0.5 * (tmp_path / "churn.onnx").stat().st_size
    assert "<svg" in (tmp_path / "report.html").read_text()


def test_images(example, tmp_path):
    model = change(onnx.load(SAMPLES / "digits_cnn.onnx"), "w0", np.s_[:], lambda w: w / 2)
    onnx.save(model, "classifier.onnx")
    top = TEST["pixels"].max()
    for at, (pixels, label) in enumerate(zip(TEST["pixels"], TEST["labels"])):
        folder = tmp_path / "photos" / f"digit_{label}"
        folder.mkdir(parents=True, exist_ok=True)
        Image.fromarray(np.uint8(127.5 + 127.5 * pixels.reshape(8, 8) / top)).save(folder / f"{at}.png")
    compressed, compared = example("Images")
    assert compressed.startswith("Top-1 9")
    assert re.match(r"Top-1 9\d\.\d\d -> 9\d\.\d\d on 500", compared)


def test_text(example, tmp_path):
    words = [f"w{n}" for n in range(200)]
    vocabulary = {word: at for at, word in enumerate(["[PAD]", "[UNK]", *words])}
    tokenizer = {"type": "WordLevel", "vocab": vocabulary, "unk_token": "[UNK]"}
    whole = {"version": "1.0", "added_tokens": [], "pre_tokenizer": {"type": "Whitespace"}, "model": tokenizer}
    (tmp_path / "tokenizer.json").write_text(json.dumps(whole))
    rng = np.random.default_rng(0)
    (tmp_path / "sentences.txt").write_text("\n".join(" ".join(rng.choice(words, 3 + n % 5)) for n in range(400)))
    signature = "(int64[N,T] input_ids, int64[N,T] attention_mask) => (float[N,T,32] y)"
    body = "e = Gather(table, input_ids) h = MatMul(e, w1) a = Tanh(h) y = MatMul(a, w2)"
    onnx.save(build(signature, body, table=(202, 16), w1=(16, 128), w2=(128, 32)), "encoder.onnx")
    (summary,) = example("Text")
    assert "Mean cosine 0.9" in summary or "Mean cosine 1" in summary
    assert "nearest neighbours stay" in summary
