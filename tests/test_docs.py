"""The manual's examples run, and its account of the code holds."""

import ast
import re
import shlex
import signal
from collections import Counter
from graphlib import TopologicalSorter

import pytest
from click.testing import CliRunner
from helpers import SAMPLES

from onnx_merge.cli import main

ROOT = SAMPLES.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
ORDER = (
    "cli api comparison pipeline report planning tracing passes recovery quality costs subgraphs data io runtime "
    "graph methods"
)
VIEW_INTERFACE = {"subgraphs.ModelView", "subgraphs.make_view"}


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


def imports():
    """For each module but the package's front, the modules that it imports. Names are tuples of their parts."""
    paths = {file: file.relative_to(ROOT).with_suffix("").parts for file in (ROOT / "onnx_merge").rglob("*.py")}
    names = {file: path[:-1] if path[-1] == "__init__" else path for file, path in paths.items()}
    found = {name: set() for name in names.values()}
    for file, name in names.items():
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Import):
                found[name] |= {tuple(alias.name.split(".")) for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                base = (*paths[file][: -node.level], *(node.module.split(".") if node.module else ()))
                found[name] |= {(*base, x.name) if (*base, x.name) in found else base for x in node.names}
    return {name: modules for name, modules in found.items() if len(name) > 1}


def packages_above(package):
    """A module that is not in `ORDER` is a helper at the bottom, below them all. `__main__` is at the top."""
    order = ORDER.split()
    if package in order:
        return order[: order.index(package)]
    return [] if package == "__main__" else order


def test_imports_go_downwards():
    wrong = []
    for (_, package, *rest), modules in imports().items():
        forbidden = {("onnx_merge", name) for name in packages_above(package)}
        foreign = {"onnx", "onnxruntime"} if package == "methods" else set()
        wrong += [(package, *rest, module) for module in modules if module[:2] in forbidden or module[0] in foreign]
    assert wrong == []


def test_imports_form_no_circle():
    TopologicalSorter(imports()).prepare()


def test_only_the_view_leaves_subgraphs():
    """Outside `subgraphs/`, code imports just the view and its maker, and neither names nor tests a kind of view."""
    package = ROOT / "onnx_merge"
    wrong = []
    for file in package.rglob("*.py"):
        if file.is_relative_to(package / "subgraphs"):
            continue
        source = file.read_text()
        leaks = re.findall(r"\b(?:Flat|Folded)[A-Z]\w*|isinstance\([^)]*View\b|vars\(self\)", source)
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.ImportFrom) and node.level:
                base = node.module.split(".") if node.module else []
                paths = [".".join([*base, alias.name]) for alias in node.names]
                leaks += [path for path in paths if path.split(".")[0] == "subgraphs" and path not in VIEW_INTERFACE]
        wrong += [(file.name, leak) for leak in leaks]
    assert wrong == []


def test_no_class_name_is_used_twice():
    trees = [ast.parse(file.read_text()) for file in (ROOT / "onnx_merge").rglob("*.py")]
    names = Counter(node.name for tree in trees for node in tree.body if isinstance(node, ast.ClassDef))
    assert [name for name, count in names.items() if count > 1] == []
