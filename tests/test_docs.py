"""The manual's examples run, and its account of the code holds."""

import ast
import re
import shlex
import signal

import pytest
from click.testing import CliRunner
from helpers import SAMPLES

from onnx_merge.cli import main

ROOT = SAMPLES.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(language):
    return [code for page in PAGES for code in re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)]


@pytest.fixture(autouse=True)
def clone(tmp_path, monkeypatch):
    (tmp_path / "sample_models").symlink_to(SAMPLES)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(signal, "signal", lambda *_: None)


@pytest.mark.parametrize("line", [line for code in blocks("sh") for line in re.findall(r"onnx-merge (sample.*)", code)])
def test_commands(line):
    result = CliRunner().invoke(main, shlex.split(line, comments=True), catch_exceptions=False)
    assert result.exit_code == 0
    assert "Parameters" in result.stdout


@pytest.mark.parametrize("code", blocks("python"))
def test_python(code, tmp_path):
    exec(code, {})
    assert (tmp_path / "small.onnx").stat().st_size


def test_the_reference_names_every_option():
    text = (ROOT / "docs" / "reference.md").read_text()
    flags = {flag for parameter in main.params for flag in parameter.opts if flag.startswith("--")} - {"--version"}
    assert [flag for flag in flags if f"`{flag}" not in text] == []


def test_imports_go_one_way():
    order = ["steps", "model", "runtime", "data", "graph", "methods"]
    for rank, package in enumerate(order):
        for file in (ROOT / "onnx_merge" / package).rglob("*.py"):
            nodes = list(ast.walk(ast.parse(file.read_text())))
            modules = {(node.module or "").split(".")[0] for node in nodes if isinstance(node, ast.ImportFrom)}
            modules |= {alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names}
            forbidden = {*order[:rank], "api", "cli", "pipeline", *["onnx", "onnxruntime"] * (package == "methods")}
            assert not modules & forbidden, file
