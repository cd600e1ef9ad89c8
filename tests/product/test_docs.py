"""The docs' examples run, generated pages are current, and committed models still work."""

import argparse
import re
import shlex
import shutil
import sys

import numpy as np
import pytest
from support import ROOT, assert_close, run_program
from support.generated_docs import PAGES

import onnxseq
from onnxseq import nn
from onnxseq.cli import main
from onnxseq.cli.commands import COMMANDS

DOCS = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
MODELS = sorted((ROOT / "models").glob("*.onnx"))


def marked(page):
    """A page that opens a published model downloads it."""
    marks = [pytest.mark.outside] * ('TextModel("' in page.read_text())
    return pytest.param(page, id=page.name, marks=marks)


@pytest.mark.parametrize("page", list(map(marked, DOCS)))
def test_examples_run(page, tmp_path, monkeypatch):
    """Runs each `python` block, and each `$ onnxseq` line of a `console` block, in order."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    shutil.copytree(ROOT / "models", "models")
    text, names = page.read_text(), {"__name__": "docs"}
    for language, code in re.findall(r"^```(python|console)\n(.*?)^```", text, re.M | re.S):
        if language == "python":
            exec(compile(code, page.name, "exec"), names)
        for command in re.findall(r"^\$ onnxseq (.*)", code, re.M):
            assert main(shlex.split(command, comments=True)) == 0, command


def anchors(page):
    """Those of its headings, as GitHub makes them."""
    headings = re.findall(r"^#+ (.*)", page.read_text().lower(), re.M)
    return {re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", DOCS, ids=lambda page: page.name)
def test_links_resolve(page):
    for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / name if name else page
        assert target.exists(), name
        assert not anchor or anchor in anchors(target), f"{name}#{anchor}"


@pytest.mark.parametrize("name", PAGES)
def test_generated_pages_are_current(name):
    assert (ROOT / name).read_text() == PAGES[name](), "run `make docs`"


def test_every_layer_is_documented():
    page = (ROOT / "docs" / "layers.md").read_text()
    assert [name for name in nn.__all__ if not re.search(rf"`(nn\.)?{name}\b", page)] == []


def test_every_public_name_and_flag_is_mentioned():
    text = "".join(page.read_text() for page in DOCS)
    names = [*onnxseq.__all__, *(f"onnxseq {command}" for command in COMMANDS)]
    for command in COMMANDS.values():
        command.add_arguments(parser := argparse.ArgumentParser())
        names += re.findall(r"--[\w-]+", parser.format_usage())
    assert [name for name in names if not re.search(rf"{name}(?![\w-])", text)] == []


@pytest.mark.parametrize("path", MODELS, ids=lambda path: path.name)
def test_committed_models_give_their_recorded_results(path, backend):
    session = onnxseq.Session(path, backend)
    with np.load(path.with_suffix(".npz")) as recorded:
        outputs = [name for name in recorded if name.startswith("y")]
        feeds = {name: recorded[name] for name in recorded if name not in outputs}
        assert_close(session.run(outputs, feeds), [recorded[name] for name in outputs])


@pytest.mark.slow
@pytest.mark.parametrize("name", ["tagger", "classifier", "stream", "int8"])
def test_export_scripts_write_what_is_committed(name, tmp_path):
    run_program(sys.executable, ROOT / "export" / f"{name}.py", tmp_path / "model.onnx")
    with np.load(ROOT / "models" / f"{name}.npz") as recorded:
        feeds = {key: recorded[key] for key in recorded if key.startswith("x")}
        outputs = [key for key in recorded if key.startswith("y")]
        got = onnxseq.Session(tmp_path / "model.onnx").run(outputs, feeds)
        assert_close(got, [recorded[key] for key in outputs])
