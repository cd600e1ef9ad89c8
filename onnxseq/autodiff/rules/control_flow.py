"""If and Loop. Their backward passes compute a subgraph's values again, so that few are kept."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from itertools import compress
from typing import Any

from onnx_ir import Value

from onnxseq.autodiff.registry import Functions, Gradients, vjp
from onnxseq.graph import checks
from onnxseq.graph.building import Op, rank, subgraph, zeros_like
from onnxseq.model.nodes import describe

_BRANCHES = ("then_branch", "else_branch")


@vjp("If", several_outputs=True, knows=_BRANCHES)
def conditional(
    op: Op,
    dys: Gradients,
    condition: Value,
    *read: Value,
    y: Any,
    wanted: Sequence[bool],
    functions: Functions,
) -> Gradients:
    from onnxseq.autodiff.body import Body  # It sweeps, and so imports the rules.

    node, sources = y[0].producer(), list(compress(read, wanted[1:]))
    seeds = {place: dy for place, dy in enumerate(dys) if dy is not None}

    def backward(body: Body, seeds: dict[int, Value], op: Op) -> list[Value]:
        own = {x: body.outer[x] for x in sources if x in body.outer}
        grads = body.backward(op, own.values(), seeds) if seeds else {}
        return [grads.get(own.get(x, x)) or zeros_like(op, x) for x in sources]

    branches = {}
    for name in _BRANCHES:
        body = Body(node.attributes[name].value, functions)
        shapes = ((body.outputs[place].shape, y[place].shape) for place in seeds)
        # PyTorch's `squeeze` has branches of two ranks. The nodes after it were read for one.
        fits = all(a is None or b is None or len(a) == len(b) for a, b in shapes)
        if not fits:
            taken = condition if name == "then_branch" else op.Not(condition)
            expected = f"the branch that gives {rank(y[min(seeds)])} axes"
            condition = checks.guard_tensor(op, condition, taken, describe(node), expected)
        trace = partial(backward, body, seeds if fits else {})
        branches[name] = body.closed(subgraph(op, trace), sources)
    results = op.If(condition, **branches, _outputs=len(sources))
    grads = dict(zip(sources, [results] if isinstance(results, Value) else results, strict=True))
    return None, *map(grads.get, read)


@vjp("Loop", several_outputs=True, knows=("body",))
def loop(
    op: Op, dys: Gradients, *inputs: Value, y: Any, wanted: Sequence[bool], functions: Functions
) -> Gradients:
    from onnxseq.autodiff.reversed_loop import ReversedLoop

    node = y[0].producer()
    return ReversedLoop(node, dys, wanted, functions).gradients(op)
