"""What the module's source says of the loop that it is in, or is starting."""

from __future__ import annotations

import ast
from collections.abc import Collection
from itertools import islice
from typing import Any, NamedTuple

from onnxseq.convert.torch.user_code import running_frames, source_of

_Loop = ast.For | ast.ListComp | ast.GeneratorExp
_FILTERS = ast.NotEq | ast.Lt | ast.LtE | ast.Gt | ast.GtE


class Place(NamedTuple):
    """An expression that is being evaluated. Each end is a line and a column."""

    file: str
    start: tuple[int, int]
    end: tuple[int, int]

    def is_in(self, node: Any) -> bool:
        start, end = (node.lineno, node.col_offset), (node.end_lineno, node.end_col_offset)
        return start <= self.start and self.end <= end

    def is_repeated_by(self, loop: _Loop) -> bool:
        return self.is_in(loop) and not self.is_in(_items(loop))


def running_places() -> list[Place]:
    """In each of the module's running functions, from the innermost."""
    places = []
    for frame, _ in running_frames():
        position = next(islice(frame.f_code.co_positions(), frame.f_lasti // 2, None))
        line, last_line, column, last_column = (number or 0 for number in position)
        places.append(Place(frame.f_code.co_filename, (line, column), (last_line, last_column)))
    return places


def in_loop() -> bool:
    return any(
        place.is_repeated_by(node)
        if isinstance(node, _Loop)
        else _is_map(node) and place.is_in(node)
        for place in running_places()
        for node in ast.walk(source_of(place.file))
    )


def starts_loop_around(places: Collection[Place]) -> bool:
    """Whether it repeats one of `places`."""
    file, loop = _starting()
    return loop is not None and any(p.file == file and p.is_repeated_by(loop) for p in places)


def starts_plain_filter() -> bool:
    """Whether it is `[t for t in ... if t != blank]`, with any such tests."""
    _, loop = _starting()
    is_comprehension = isinstance(loop, ast.ListComp | ast.GeneratorExp)
    return is_comprehension and len(loop.generators) == 1 and _is_plain(loop)


def _starting() -> tuple[str | None, Any]:
    """By Python's version, asking for an iterator belongs to the items or to the whole loop."""
    for place in running_places()[:1]:
        loops = [node for node in ast.walk(source_of(place.file)) if isinstance(node, _Loop)]
        for loop in reversed(loops):
            if place.is_in(_items(loop)) or place.start == (loop.lineno, loop.col_offset):
                return place.file, loop
    return None, None


def _items(loop: _Loop) -> ast.expr:
    return (loop if isinstance(loop, ast.For) else loop.generators[0]).iter


def _is_map(node: ast.AST) -> bool:
    return isinstance(node, ast.Call) and ast.unparse(node.func) == "map"


def _is_plain(loop: ast.ListComp | ast.GeneratorExp) -> bool:
    name = ast.unparse(loop.generators[0].target)
    itself = name, f"{name}.item()"

    def only_narrows(test: ast.expr) -> bool:
        if isinstance(test, ast.BoolOp):
            return isinstance(test.op, ast.And) and all(map(only_narrows, test.values))
        return (
            isinstance(test, ast.Compare)
            and [isinstance(each, _FILTERS) for each in test.ops] == [True]
            and ast.unparse(test.left) in itself
            and name not in map(ast.unparse, ast.walk(test.comparators[0]))
        )

    is_token = ast.unparse(loop.elt) in (*itself, f"int({name})")
    return is_token and all(map(only_narrows, loop.generators[0].ifs))
