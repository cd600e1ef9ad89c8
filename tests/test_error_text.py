"""How errors read."""

import ast
import pickle

import pytest
from support import ROOT

import onnxseq


def test_names_are_escaped_and_our_own_lines_are_kept():
    with pytest.raises(onnxseq.Error) as raised:
        onnxseq.Session("a\nb\x1b[2J")
    assert str(raised.value).startswith(r"cannot read a\nb\x1b[2J: ")
    error = pickle.loads(pickle.dumps(onnxseq.Error("a\nb:", "  c")))
    assert str(error).splitlines() == [r"a\nb:", "  c"]


def test_no_message_makes_its_lines_with_a_newline():
    """It would be escaped. Each line is an argument."""
    sources = (path for path in (ROOT / "onnxseq").rglob("*.py") if r"\n" in path.read_text())
    wrong = [
        f"{path}:{node.lineno}"
        for path in sources
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Raise) and r"\n" in ast.unparse(node)
    ]
    assert not wrong
