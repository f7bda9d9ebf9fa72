"""The command: exit codes, messages, reports, and what it leaves on disk."""

import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from click.testing import CliRunner
from helpers import SAMPLES, dense, plant

from onnx_merge import compress
from onnx_merge.cli import main

SIGMOID = SAMPLES / "digits_sigmoid.onnx"
DATA = SAMPLES / "digits_inputs.npy"
ROOT = SAMPLES.parent


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    """A working folder with an old OUT in it. The command's signal handlers do not outlive a test."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    Path("out.onnx").write_bytes(b"old")


def command(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)


def assert_untouched(*others):
    """The old OUT is as it was, and the folder holds nothing else but the `others`."""
    assert Path("out.onnx").read_bytes() == b"old"
    assert sorted(os.listdir()) == sorted(["out.onnx", *others])


def test_the_main_job(accuracy):
    result = command(SIGMOID, "out.onnx", "--retention", 0.3)
    assert (result.exit_code, result.stderr) == (0, "")
    assert re.search(r"hidden1 +neurons +256 +0 +77", result.stdout)
    for word in ("Parameters", "Multiply-accumulates", "Bytes", "Latency", "synthetic", "Guessed", "graph output"):
        assert word in result.stdout
    assert Path("out.onnx").stat().st_size < 0.17 * SIGMOID.stat().st_size
    assert accuracy("out.onnx") >= accuracy(SIGMOID) - 0.01


def test_the_same_seed_gives_the_same_bytes_in_the_library_too():
    for name, seed in (("a", 1), ("b", 2)):
        assert command(SIGMOID, name, "--macs", 0.1, "--seed", seed, "--samples", 300, "--quiet").output == ""
    compress(SIGMOID, macs=0.1, seed=1, samples=300).save("c")
    assert Path("c").read_bytes() == Path("a").read_bytes() != Path("b").read_bytes()


@pytest.mark.parametrize(
    "content", [None, b"", b"not a model\n", SIGMOID.read_bytes()[:5000]], ids=["missing", "empty", "text", "cut"]
)
def test_an_unusable_model(content):
    written = []
    if content is not None:
        Path("in.onnx").write_bytes(content)
        written.append("in.onnx")
    result = command("in.onnx", "out.onnx")
    assert result.exit_code == 1
    assert re.fullmatch(r"Error: .*'in.onnx'.*\n", result.stderr)
    assert_untouched(*written)


@pytest.mark.parametrize(
    ("arguments", "code", "message"),
    [
        *((["--retention", value], 2, "more than 0 and at most 1") for value in ("0", "1.5", "-1", "nan")),
        (["--retention", 0.5, "--macs", 0.5], 2, "does not combine"),
        (["--provider", "Abacus"], 2, "CPUExecutionProvider"),
        (["--input-shape", "pixels:1,65"], 2, "does not fit"),
        (["--input-range", "nope:0,1"], 2, "'pixels'"),
        (["--layer", "hidden1"], 2, "GLOB=R"),
        (["--report", "r.txt"], 2, ".json or .html"),
        (["--inspect"], 2, "writes no model"),
        (["--data", "none.npy"], 1, "No such file"),
        (["--report", "no/r.json"], 1, "cannot write"),
        (["--params", 0.0001], 3, "smallest reachable"),
        (["--retention", 0.01, "--method", "l1", "--data", DATA], 3, "--max-error"),
    ],
)
def test_failures_leave_out_as_it_was(arguments, code, message):
    result = command(SIGMOID, "out.onnx", *arguments)
    assert result.exit_code == code
    assert message in result.stderr
    assert_untouched()


def test_an_unwritable_folder_is_found_before_the_model_is_read():
    assert "cannot write 'no/out.onnx'" in command("missing.onnx", "no/out.onnx").stderr


def test_out_may_be_in():
    onnx.save(plant(dense(), "w1", "b1"), "out.onnx")
    Path("out.onnx").chmod(0o640)
    assert command("out.onnx", "out.onnx").exit_code == 0
    assert sorted(tuple(t.dims) for t in onnx.load("out.onnx").graph.initializer) == [(3,), (3, 6), (6,), (6, 5)]
    assert Path("out.onnx").stat().st_mode & 0o777 == 0o640


def in_process_of_its_own(prelude):
    """Run the command in a new Python process, after the code in `prelude`."""
    script = f"import os, signal\n{prelude}\nfrom onnx_merge.cli import main\nmain()"
    arguments = [sys.executable, "-c", script, SIGMOID, "out.onnx", "--report", "r.json"]
    return subprocess.run(arguments, capture_output=True, text=True, timeout=100)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGHUP])
def test_a_signal_while_writing(number):
    done = in_process_of_its_own(
        f"signal.signal(signal.SIGHUP, signal.SIG_DFL); os.fsync = lambda _: signal.raise_signal({int(number)})"
    )
    assert (done.returncode, done.stderr) == (128 + number, "Stopped.\n")
    assert_untouched()


def test_a_write_that_fails_half_way():
    done = in_process_of_its_own("import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))")
    assert (done.returncode, done.stderr) == (1, "Error: cannot write 'out.onnx': File too large\n")
    assert_untouched()


def test_which_signals_unwind(monkeypatch):
    handlers = {}
    monkeypatch.setattr(signal, "signal", handlers.__setitem__)
    monkeypatch.setattr(signal, "getsignal", lambda _: signal.SIG_IGN)  # as under nohup
    command("missing.onnx", "out.onnx")
    assert set(handlers) == {signal.SIGINT, signal.SIGTERM, signal.SIGQUIT}


def test_broken_streams_do_not_fail_a_finished_run():
    done = in_process_of_its_own("import sys; os.dup2(os.open(os.devnull, os.O_RDONLY), 1); sys.stderr = None")
    assert (done.returncode, done.stderr) == (0, "")
    onnx.checker.check_model("out.onnx")


def test_an_unexpected_exception_is_one_line(monkeypatch):
    monkeypatch.setattr("onnx_merge.report.text.summary", lambda _: 1 / 0)
    result = command(SIGMOID, "out.onnx")
    assert (result.exit_code, result.stderr) == (1, "Error: unexpected ZeroDivisionError: division by zero\n")
    assert_untouched()


@pytest.mark.parametrize("link", [os.link, os.symlink])
@pytest.mark.parametrize("data", ["feeds", "feeds/x.npy"])
def test_no_output_may_be_the_data(link, data):
    os.mkdir("feeds")
    np.save("feeds/x.npy", np.zeros((3, 64)))
    link("feeds/x.npy", "twin.json")
    for outputs in (["feeds/x.npy"], ["twin.json"], ["out.onnx", "--report", "twin.json"]):
        result = command(SIGMOID, *outputs, "--data", data)
        assert result.exit_code == 2
        assert "calibration data" in result.stderr
    assert np.load("twin.json").shape == (3, 64)


def test_help_imports_no_heavy_library():
    line = [sys.executable, "-X", "importtime", "-m", "onnx_merge", "--help"]
    result = subprocess.run(line, cwd=ROOT, capture_output=True, text=True, check=True)
    imported = {row.split("|")[-1].strip() for row in result.stderr.splitlines()}
    assert "--retention" in result.stdout
    assert imported & {"click", "numpy", "onnx", "rich"} == {"click"}


def test_json_report_matches_its_documentation():
    arguments = ["--retention", 0.25, "--method", "m-av", "--max-error", "inf", "--data", DATA, "--report", "r.json"]
    assert command(SIGMOID, "out.onnx", *arguments).exit_code == 0
    report = json.loads(Path("r.json").read_text(), parse_constant=pytest.fail)
    assert (report["schema_version"], report["seed"], report["options"]["max_error"]) == (1, 0, "inf")
    assert report["after"]["bytes"] == Path("out.onnx").stat().st_size
    group = report["groups"][0]
    assert len(group["kept"]) == len(group["clusters"]) == 64
    assert sorted(unit for cluster in group["clusters"] for unit in cluster) == list(range(256))
    documented = set(re.findall(r"`(\w+)`", (ROOT / "docs" / "report.md").read_text()))
    assert {*report, *group, *report["inputs"], *report["after"]} <= documented


def test_inspect_lists_dead_units_and_draws_the_curve():
    result = command(SAMPLES / "digits_sparse.onnx", "--inspect", "--data", DATA, "--report", "r.html")
    assert int(re.search(r"hidden1 +neurons +128 +(\d+) +[\d.]+% +[\d.]+%", result.stdout)[1]) > 0
    assert "Smallest reachable" in result.stdout
    page = Path("r.html").read_text()
    assert "<polyline" in page
    assert not re.search(r"<script|src=|href=|url\(", page)
    assert_untouched("r.html")


def test_names_stay_text():
    model = dense()
    name = "<img src=x>[bold]:smile:\x1b[2J\u202e{{7*7}}"
    model.graph.node[0].name = name
    onnx.save(model, "in.onnx")
    np.save("x.npy", np.random.default_rng(0).standard_normal((50, 5)))
    result = command("in.onnx", "out.onnx", "--layer", f"{name}=0.9", "--data", "x.npy", "--report", "r.html")
    assert r"<img src=x>[bold]:smile:\x1b[2J\u202e{{7*7}}" in result.stdout
    assert r"&lt;img src=x&gt;[bold]:smile:\x1b[2J\u202e{{7*7}}" in Path("r.html").read_text()
    assert "\x1b" not in command("in.onnx", "out.onnx", "--keep", "img").stderr


@pytest.mark.parametrize("arguments", [["ESCAPE"], ["--ESCAPE"], ["--seed", "ESCAPE"], ["--method", "ESCAPE"]])
def test_a_usage_error_passes_no_escape_on(arguments):
    arguments = [argument.replace("ESCAPE", "\x1b]0;title\x07\u202e") for argument in arguments]
    result = CliRunner().invoke(main, [str(SIGMOID), "out.onnx", *arguments], color=True)
    assert result.exit_code == 2
    assert "Usage:" in result.stderr
    assert {"\x1b", "\x07", "\u202e"}.isdisjoint(result.stderr)
