"""Tells the module's own code from PyTorch's and ours, to name its lines in errors."""

from __future__ import annotations

import ast
import linecache
import sys
import traceback
from collections.abc import Callable, Iterable
from contextlib import suppress
from types import FrameType
from typing import Any

_LIBRARIES = {"torch", "numpy", "sympy", "mpmath", "onnxseq", "onnxscript", "onnx_ir", "onnx"}
_LIBRARIES |= sys.stdlib_module_names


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
    return _first_line(_running()[3:4])


def in_validation() -> bool:
    """Whether the module's code is in the condition of an `assert`, or of an `if` that raises."""
    source, line = _source()
    return any(
        node.test.lineno <= line <= (node.test.end_lineno or 0)
        for node in ast.walk(source)
        if isinstance(node, ast.Assert | ast.If)
        if isinstance(node, ast.Assert)
        or (isinstance(node.body[-1], ast.Raise) and not node.orelse)
    )


def in_plain_map() -> bool:
    """Whether the module's code is starting `[f(n) for n in ...]`, where `f` is arithmetic."""
    source, line = _source()
    return any(
        node.lineno <= line <= (node.end_lineno or 0)
        and [(type(loop.target), loop.ifs) for loop in node.generators] == [(ast.Name, [])]
        and all(map(_is_arithmetic, ast.walk(node.elt)))
        for node in ast.walk(source)
        if isinstance(node, ast.ListComp | ast.GeneratorExp)
    )


def _is_arithmetic(node: ast.AST) -> bool:
    if isinstance(node, ast.Call):
        return ast.unparse(node.func).rpartition(".")[2] in ("int", "item", "min", "max")
    return not isinstance(node, ast.Subscript | ast.IfExp | ast.List | ast.Tuple | ast.Compare)


def _source() -> tuple[ast.AST, int]:
    """The file of the module's innermost running line, and that line."""
    for frame, line in _running():
        if _is_users(frame):
            with suppress(SyntaxError):
                return ast.parse("".join(linecache.getlines(frame.f_code.co_filename))), line
            break
    return ast.parse(""), 0


def _running() -> list[tuple[FrameType, int]]:
    frames: list[tuple[FrameType, int]] = []
    for frame, line in traceback.walk_stack(sys._getframe()):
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
    return name.partition(".")[0] not in _LIBRARIES
