"""The sizes for which a trace holds, as checks that its file makes when it runs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import onnx
import onnx_ir as ir

from onnxseq.convert.torch import formulas
from onnxseq.convert.torch.formulas import Term, formula
from onnxseq.graph.building import size
from onnxseq.graph.checks import guard_tensor
from onnxseq.graph.emit import tidy
from onnxseq.model.editor import editing, hand_out
from onnxseq.runtime.feeds import Feeds


@dataclass(frozen=True)
class Limit:
    expected: Term
    where: tuple[Term, ...] = ()  # It applies only where all of these hold.
    #: The line that is the cause, unless the module does not take the other sizes either.
    place: str | None = None

    @property
    def broken(self) -> Term:
        term: Term = formula("Not", self.expected)
        for condition in self.where:
            term = formula("And", condition, term)
        return term

    def refuses(self, feeds: Feeds) -> bool:
        return bool(formulas.evaluate(self.broken, sizes_of(feeds)).any())

    def __str__(self) -> str:
        where = " and ".join(map(formulas.text, self.where))
        return formulas.text(self.expected) + (where and f" where {where}")


def size_name(tensor: str, axis: int) -> str:
    return f"{tensor}.shape[{axis}]"


def each_name(lengths: str) -> str:
    return f"each of {lengths}"


def sizes_of(feeds: Feeds) -> Mapping[str, Any]:
    sizes = {size_name(name, k): n for name, x in feeds.items() for k, n in enumerate(x.shape)}
    return sizes | {each_name(name): x for name, x in feeds.items()}


def with_limits(source: onnx.ModelProto, limits: Sequence[Limit]) -> onnx.ModelProto:
    """The checks hold back the outputs, so what reads the graph finds its inputs as they were."""
    model = ir.from_proto(source)
    axes = {
        size_name(str(x.name), axis): (x, axis)
        for x in model.graph.inputs
        for axis in range(len(x.shape or ()))
    }
    whole = {each_name(str(x.name)): x for x in model.graph.inputs}
    with editing(model, "limit") as op:

        def read(name: str) -> ir.Value:
            return whole[name] if name in whole else size(op, *axes[name])

        checks = [(formulas.build(op, limit.broken, read), limit) for limit in limits]
        for output in model.graph.outputs:
            checked = output
            for broken, limit in checks:
                checked = guard_tensor(op, checked, broken, "this export's sizes", str(limit))
            hand_out(op, output, checked)
    tidy(model)
    return ir.to_proto(model)
