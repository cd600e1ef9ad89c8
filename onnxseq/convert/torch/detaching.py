"""Marks where a trace stops gradients: at `detach`, and at the end of a `no_grad` block.

A mark is a dropout of ratio 0, which PyTorch's exporter keeps where it would remove the `detach`.
"""

from __future__ import annotations

import operator
import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch.fx import Node, traceback
from torch.overrides import TorchFunctionMode

from onnxseq.convert.torch import internals
from onnxseq.convert.torch.loops.markers import is_carried

_NO_GRAD = "onnxseq.no_grad"
_DETACHES = (torch.ops.aten.detach.default, torch.ops.aten.detach_.default)
_FILLS = re.compile(r"new_|\w+_like")  # They take only a type or a shape from their input.
#: Whether gradients flow inside each context.
_CONTEXTS: dict[Any, Callable[[Any], bool]] = {
    torch.no_grad: lambda _: False,
    torch.enable_grad: lambda _: True,
    torch.set_grad_enabled: lambda context: context.mode,
    torch.inference_mode: lambda context: not context.mode,
}


@contextmanager
def noting_no_grad() -> Iterator[None]:
    """The whole trace runs without gradients, so the module's own blocks are followed here."""
    flows = [True]

    class Noting(TorchFunctionMode):
        def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
            with traceback.annotate({} if flows[-1] else {_NO_GRAD: True}):
                return func(*args, **kwargs or {})

    def enter(flows_in: Callable[[Any], bool], context: Any) -> None:
        flows.append(flows_in(context))

    with ExitStack() as stack:
        for kind, flows_in in _CONTEXTS.items():
            stack.enter_context(internals.preceded(kind.__enter__, partial(enter, flows_in)))
            stack.enter_context(internals.preceded(kind.__exit__, lambda *_: flows.pop()))
        stack.enter_context(traceback.preserve_node_meta())
        stack.enter_context(Noting())
        yield


def mark_stops(program: torch.export.ExportedProgram) -> None:
    """Only where a parameter or a float input comes before, so that masks stay as they are."""
    graph, signature = program.graph, program.graph_signature
    sources = {*signature.inputs_to_parameters, *signature.user_inputs}
    nodes, varied, stopped = list(graph.nodes), set[Node](), set[Node]()
    for node in nodes:
        # A loop's state comes after all that the round before has read.
        is_source = node.name in sources or is_carried(node)
        is_varied = is_source or not varied.isdisjoint(node.all_input_nodes)
        if is_varied and any(map(_is_float, _results(node))) and not _FILLS.match(node.name):
            varied.update(_with_bases(node))
        if _stops(node, stopped):
            stopped.add(node)
    for node in nodes:
        if node in stopped and node in varied and _is_float(node.meta["val"]):
            readers = [x for x in node.users if x not in stopped and _reads_values(x)]
            if readers and _may_be_copied(node, readers, nodes):
                _mark(program, node, readers)
    program.graph_module.recompile()


def _stops(node: Node, stopped: set[Node]) -> bool:
    if node.target is operator.getitem:
        return node.args[0] in stopped
    # What a block changes in place keeps the gradient that it had.
    is_kept = internals.changes_in_place(node) and node.args[0] not in stopped
    return node.target in _DETACHES or (_NO_GRAD in node.meta.get("custom", ()) and not is_kept)


def _with_bases(node: Node) -> Iterator[Node]:
    """`y[0] = x` changes `y` too."""
    yield node
    for source in node.all_input_nodes[:1]:
        if internals.share_memory(source, node):
            yield from _with_bases(source)


def _results(node: Node) -> list[Any]:
    return internals.tree_leaves(node.meta.get("val"))


def _reads_values(node: Node) -> bool:
    return node.op == "output" or any(map(torch.is_tensor, _results(node)))


def _is_float(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.is_floating_point()


def _may_be_copied(node: Node, readers: list[Node], nodes: list[Node]) -> bool:
    """Not if it shares memory with a tensor, and one is read after the other has been changed.

    That is the case in `scores.data.masked_fill_(...)`, where the gradient does go on.
    """
    sharing = {x for x in nodes if internals.share_memory(x, node)}
    views, changed = {node}, set[bool]()
    for later in nodes[min(map(nodes.index, readers)) :]:
        read = [x for x in later.all_input_nodes if x in sharing]
        sides = [x in views and (x is not node or later in readers) for x in read]
        if any((not side) in changed for side in sides):
            return False
        if sides and later in sharing:
            views.update([later] * sides[0])
            changed.update(sides[:1] * internals.changes_in_place(later))
    return True


def _mark(program: torch.export.ExportedProgram, node: Node, readers: list[Node]) -> None:
    graph, value = program.graph, node.meta["val"]
    with graph.inserting_before(min(readers)):
        pair = graph.call_function(torch.ops.aten.native_dropout.default, (node, 0.0, True))
        mark = graph.call_function(operator.getitem, (pair, 0))
    pair.meta, mark.meta = node.meta | {"val": (value, value)}, dict(node.meta)
    for reader in readers:
        reader.replace_input_with(node, mark)
        if reader.op == "output":
            program.graph_signature.replace_all_uses(node.name, mark.name)
