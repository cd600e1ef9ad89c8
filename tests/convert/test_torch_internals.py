"""The private parts of PyTorch that `export` leans on are where, and what, they were."""

import ast

import numpy as np
import pytest
import torch
from support import ROOT
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from onnxseq.convert.torch import formulas, internals


def test_no_other_file_reaches_into_pytorch():
    def is_private(node):
        if isinstance(node, ast.ImportFrom | ast.Import):
            names = (f"{getattr(node, 'module', '')}.{x.name}".lstrip(".") for x in node.names)
            return any(n.startswith("torch") and ("._" in n or "experimental" in n) for n in names)
        if not isinstance(node, ast.Attribute) or ast.unparse(node.value) in ("self", "sys", "ir"):
            return False
        return node.attr == "node" or (node.attr.startswith("_") and not node.attr.endswith("__"))

    for path in (ROOT / "onnxseq" / "convert" / "torch").rglob("*.py"):
        found = [ast.unparse(n) for n in ast.walk(ast.parse(path.read_text())) if is_private(n)]
        assert path.name == "internals.py" or not found, (path.name, found)


@pytest.mark.parametrize(
    "function",
    [
        lambda n: (3 * n - 1) // 4 + -n % 5,
        lambda n: torch.sym_min(n, 7) * torch.sym_max(n, 3) + n**2,
        lambda n: torch.sym_int((n - 12) / 4) + round(n / 3),
        lambda n: torch.sym_int(n**0.5) + (n / 2).__ceil__() + (n / 3).__floor__(),
    ],
)
def test_symbolic_sizes_become_formulas(function):
    size = ShapeEnv().create_unbacked_symint()
    torch._check(size >= 1)
    term = internals.term_of(function(size), {internals.symbol_of(size): "n"})
    sizes = np.arange(1, 30)
    assert formulas.evaluate(term, {"n": sizes}).tolist() == [function(int(n)) for n in sizes]


def test_assumptions_are_seen_with_who_made_them():
    names, seen = {}, []

    class Asks(torch.nn.Module):
        def forward(self, x):
            assert isinstance(x, internals.TracedTensor)
            names[internals.symbol_of(x.shape[0])] = "n"
            torch._check(x.shape[0] < 900)
            return x.clone().add_(1).split(100)[0] if x.shape[0] != 1 else x

    with internals.size_oblivious(True), internals.watching_assumptions(names, seen.append):
        shapes = ({0: torch.export.Dim.DYNAMIC},)
        program = torch.export.export(Asks(), (torch.ones(5),), dynamic_shapes=shapes, strict=False)
    found = [(a.origin, formulas.text(a.condition), a.is_implied) for a in seen]
    assert found[:2] == [("check", "n < 900", False), ("module", "not n == 1", False)]
    assert found[2][0] == "operator"
    assert sum(map(internals.changes_in_place, program.graph.nodes)) == 1


def test_tensors_and_layers():
    x, layer = torch.ones(2), torch.nn.GRU(2, 3)
    before = internals.edits(x)
    assert internals.edits(x.add_(1)) == before + 1
    assert internals.READ_DATA(x).data_ptr() == x.data_ptr()
    assert internals.tree_leaves(([x], {"a": 1})) == [x, 1]
    assert [*map(id, internals.weights_of(layer))] == [*map(id, layer.parameters())]
