"""Tells the module's own code from PyTorch's and ours, to name its lines in errors."""

from __future__ import annotations

import ast
import linecache
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import lru_cache
from types import CodeType, FrameType
from typing import Any

_LIBRARIES = {"torch", "numpy", "sympy", "mpmath", "onnxseq", "onnxscript", "onnx_ir", "onnx"}
_LIBRARIES |= sys.stdlib_module_names
_NUMBER_CALLS = {"int", "item", "min", "max", "floor", "ceil"}


def namespaces_run_by(call: Callable[[], Any]) -> list[dict[str, Any]]:
    """The globals of the user's functions that `call` runs."""
    found: dict[int, dict[str, Any]] = {}

    def note(frame: FrameType, event: str, _: Any) -> None:
        if event == "call" and _is_users(frame):
            found[id(frame.f_globals)] = frame.f_globals

    before = sys.getprofile()
    # A profiler written in C cannot be put back from here.
    sys.setprofile(note)
    try:
        call()
    finally:
        sys.setprofile(before if callable(before) else None)
    return list(found.values())


def current_line() -> str | None:
    """The innermost line of the module's code that is running."""
    return _first_line(_running())


def calling_line() -> str | None:
    """The line that called our caller, if it is the module's."""
    return _first_line(_running()[2:3])


def running_lines() -> list[tuple[CodeType, int]]:
    """Where the module's code is, from the innermost call."""
    return [(frame.f_code, line) for frame, line in _running() if _is_users(frame)]


def running_objects(kind: type) -> list[Any]:
    """Those whose methods these are."""
    owners = (frame.f_locals.get("self") for frame, _ in _running() if _is_users(frame))
    return [owner for owner in owners if isinstance(owner, kind)]


def start_of(function: Any) -> str:
    code = getattr(function, "__code__", None)
    return _describe(code.co_filename, code.co_firstlineno) if code else "it"


def in_validation() -> bool:
    """Whether the module's code is in a condition of which one outcome ends the call with an error.

    That is the condition of an `assert`, or of an `if` that raises, where nothing may catch it.
    """
    sources = list(_sources())
    if not sources or any(_is_caught(*source) for source in sources):
        return False
    source, line = sources[0]
    return any(
        _spans([node.test], line)
        for node in ast.walk(source)
        if isinstance(node, ast.Assert | ast.If)
        if isinstance(node, ast.Assert) or (_raises(node.body) and not node.orelse)
    )


def in_while_test() -> bool:
    """Whether the module's code is in the condition of a `while`, which is one comparison."""
    source, line = next(_sources(), (ast.parse(""), 0))
    tests = (node.test for node in ast.walk(source) if isinstance(node, ast.While))
    return any(_spans([x], line) and isinstance(x, ast.Compare) and not x.ops[1:] for x in tests)


def _is_caught(source: ast.AST, line: int) -> bool:
    def catches(node: ast.Try | ast.With) -> bool:
        if isinstance(node, ast.With):
            return any("suppress(" in ast.unparse(item) for item in node.items)
        return not all(_raises(handler.body) for handler in node.handlers)

    blocks = (node for node in ast.walk(source) if isinstance(node, ast.Try | ast.With))
    return any(_spans(block.body, line) and catches(block) for block in blocks)


def _raises(body: Sequence[ast.stmt]) -> bool:
    inner = (node for statement in body for node in ast.walk(statement))
    may_leave = any(isinstance(node, ast.Return | ast.Break | ast.Continue) for node in inner)
    return isinstance(body[-1], ast.Raise) and not may_leave


def _spans(nodes: Sequence[ast.stmt | ast.expr], line: int) -> bool:
    return nodes[0].lineno <= line <= (nodes[-1].end_lineno or 0)


def in_plain_map() -> bool:
    """Whether the module's code is starting `[f(n) for n in ...]`, where `f` is arithmetic."""
    source, line = next(_sources(), (ast.parse(""), 0))
    return any(
        _spans([node], line)
        and [(type(loop.target), loop.ifs) for loop in node.generators] == [(ast.Name, [])]
        and all(map(_is_arithmetic, ast.walk(node.elt)))
        for node in ast.walk(source)
        if isinstance(node, ast.ListComp | ast.GeneratorExp)
    )


def _is_arithmetic(node: ast.AST) -> bool:
    if isinstance(node, ast.Call):
        return ast.unparse(node.func).rpartition(".")[2] in _NUMBER_CALLS
    return not isinstance(node, ast.Subscript | ast.IfExp | ast.List | ast.Tuple | ast.Compare)


def _sources() -> Iterator[tuple[ast.AST, int]]:
    """The file and the line of each of the module's running frames, from the innermost."""
    return ((source_of(frame.f_code.co_filename), line) for frame, line in running_frames())


def running_frames() -> list[tuple[FrameType, int]]:
    return [(frame, line) for frame, line in _running() if _is_users(frame)]


def source_of(file: str) -> ast.AST:
    return _parsed("".join(linecache.getlines(file)))


@lru_cache(maxsize=16)
def _parsed(text: str) -> ast.AST:
    with suppress(SyntaxError):
        return ast.parse(text)
    return ast.parse("")


def _running() -> list[tuple[FrameType, int]]:
    # Not from our own frame, which holds the list: that cycle would keep every frame's tensors
    # alive, and PyTorch then takes a traced one for a constant.
    frames: list[tuple[FrameType, int]] = []
    for frame, line in traceback.walk_stack(sys._getframe(1)):
        if frame.f_globals.get("__name__") == "onnxseq.convert.torch.arguments":
            return frames  # Beyond it lies the caller of `export`.
        frames.append((frame, line))
    return []


def line_of(error: BaseException | None) -> str | None:
    """The innermost line of the module's code that `error`, or its cause, came through."""
    while error is not None:
        if line := _first_line(reversed(list(traceback.walk_tb(error.__traceback__)))):
            return line
        error = error.__cause__
    return None


def raised(error: BaseException) -> bool:
    """Whether the module's own code raised `error`."""
    return _is_users(list(traceback.walk_tb(error.__traceback__))[-1][0])


def _first_line(frames: Iterable[tuple[FrameType, int]]) -> str | None:
    lines = (_describe(f.f_code.co_filename, line) for f, line in frames if _is_users(f))
    return next(lines, None)


def _describe(file: str, line: int) -> str:
    text = linecache.getline(file, line).strip()
    return f"{file}, line {line}" + (f", `{text}`" if text else "")


def _is_users(frame: FrameType) -> bool:
    name = frame.f_globals.get("__name__")
    if not isinstance(name, str) or frame.f_code.co_filename.startswith("<eval_with_key"):
        return False
    return is_users_module(name)


def is_users_module(name: str) -> bool:
    return name.partition(".")[0] not in _LIBRARIES
