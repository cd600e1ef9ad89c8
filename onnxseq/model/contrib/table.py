"""Which function spells out which node."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import onnx_ir as ir

from onnxseq.graph.building import Op
from onnxseq.model.nodes import kind

Spelling = Callable[[Op, ir.Node], Sequence[ir.Value]]
Condition = Callable[[ir.Node], bool]
SPELLINGS: dict[str, tuple[Spelling, Condition]] = {}


def spelling(*kinds: str, when: Condition = lambda _: True) -> Callable[[Spelling], Spelling]:
    def register(function: Spelling) -> Spelling:
        SPELLINGS.update(dict.fromkeys(kinds, (function, when)))
        return function

    return register


def can_spell(node: ir.Node) -> bool:
    return kind(node) in SPELLINGS and SPELLINGS[kind(node)][1](node)


def spelled(op: Op, node: ir.Node) -> Sequence[ir.Value]:
    """What stands for the node's outputs. Some spellings need the ranks of its inputs."""
    return SPELLINGS[kind(node)][0](op, node)
