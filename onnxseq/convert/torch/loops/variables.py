"""Reads and writes the variables of running functions, and all that they hold."""

from __future__ import annotations

import ctypes
import dis
import inspect
import re
import sys
from collections.abc import Callable, Hashable, Mapping
from functools import lru_cache
from types import CodeType, FrameType, SimpleNamespace
from typing import Any

from onnxseq.convert.torch import user_code

Path = tuple[Hashable, ...]  # a frame's depth, a variable's name, then keys, indices and attributes
_IN_PLACE = re.compile(r"<(\w+comp|genexpr)>")
_ENDS = ("RETURN_", "RAISE_", "RERAISE")
_ALWAYS_JUMPS = ("JUMP_FORWARD", "JUMP_BACKWARD")


class Variables:
    """Those that `frame` may yet read and, for a generator, those of its consumer.

    They reach into the attributes of the user's objects, and of instances of `holder`.
    """

    def __init__(self, frame: FrameType, holder: type) -> None:
        self._frames, self._holder = [frame], holder
        while frame.f_code.co_flags & inspect.CO_GENERATOR and frame.f_back:
            self._frames.append(frame := frame.f_back)

    def read(self) -> dict[Path, Any]:
        found: dict[Path, Any] = {}
        self._visit(found.setdefault)
        return found

    def write(self, values: Mapping[Path, Any]) -> None:
        self._visit(values.get)

    def _visit(self, change: Callable[[Path, Any], Any]) -> None:
        seen: set[int] = set()

        def visit(path: Path, old: Any) -> Any:
            if (new := change(path, old)) is not old:
                return new
            if isinstance(old, tuple):
                items = [visit((*path, i), item) for i, item in enumerate(old)]
                if all(a is b for a, b in zip(items, old, strict=True)):
                    return old
                return type(old)(*items) if hasattr(old, "_fields") else type(old)(items)
            entries: Any = _mutable_entries(old, self._holder)
            if entries and id(entries) not in seen:
                seen.add(id(entries))
                for key in list(entries) if isinstance(entries, dict) else range(len(entries)):
                    if (item := visit((*path, key), entries[key])) is not entries[key]:
                        entries[key] = item
            return old

        for depth, frame in enumerate(self._frames):
            own = dict(frame.f_locals)
            for name in (name for name in own if _is_live(frame.f_code, frame.f_lasti, name)):
                if (value := visit((depth, name), own[name])) is not own[name]:
                    _assign(frame, name, value)


def spelled(path: Path) -> str:
    """The variable that holds it, and its own name if that is another."""
    names = [part for part in path if isinstance(part, str)]
    return ".".join(dict.fromkeys([names[0], names[-1]]))


def _mutable_entries(value: Any, holder: type) -> Any:
    if type(value) is list or isinstance(value, dict):
        return value
    is_users = user_code.is_users_module(type(value).__module__)
    if isinstance(value, (holder, SimpleNamespace)) or is_users:
        return getattr(value, "__dict__", None)
    return None


def _assign(frame: FrameType, name: str, value: Any) -> None:
    """As a debugger does."""
    frame.f_locals[name] = value
    if sys.version_info < (3, 13):  # From then on, f_locals writes through.
        ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), ctypes.c_int(0))


@lru_cache(maxsize=1024)
def _is_live(code: CodeType, offset: int, name: str) -> bool:
    """Whether some way on from `offset` reads the variable before it is assigned."""
    steps = list(dis.get_instructions(code))
    places = {step.offset: i for i, step in enumerate(steps)}
    # A comprehension reads a variable where it is written, and a function wherever it is called.
    inner = (
        x for x in code.co_consts if isinstance(x, CodeType) and not _IN_PLACE.match(x.co_name)
    )
    is_shared = any(name in own.co_freevars for own in (code, *inner))
    # Each place comes with whether the name is still that of a comprehension's own variable.
    waiting, seen = [(places[max(at for at in places if at <= offset)], False)], set()
    while waiting:
        if (state := waiting.pop()) in seen:
            continue
        seen.add(state)
        i, is_borrowed = state
        step, uses = steps[i], _uses_of(steps[i], name)
        if uses and step.opname == "LOAD_FAST_AND_CLEAR":
            # From Python 3.12, a comprehension sets it aside, and puts it back after its loop.
            loop = next(later for later in steps[i:] if later.opname == "FOR_ITER")
            waiting.append((places[loop.argval], True))
            continue
        if is_borrowed and "STORE" in uses:
            is_borrowed, uses = False, uses[uses.index("STORE") + 1 :]
        if uses and not is_borrowed:
            if uses[0] != "STORE":
                return True
        elif step.opname.startswith(_ENDS):
            if is_shared:  # An inner or outer function may have read it.
                return True
        else:
            later = [places[step.argval]] if step.opcode in dis.hasjrel else []
            later += [] if step.opname.startswith(_ALWAYS_JUMPS) else [i + 1]
            waiting += [(place, is_borrowed) for place in later]
    return False


def _uses_of(step: dis.Instruction, name: str) -> list[str]:
    if step.opcode not in (*dis.haslocal, *dis.hasfree):
        return []
    # One instruction may stand for two, as STORE_FAST_LOAD_FAST does.
    names = step.argval if isinstance(step.argval, tuple) else (step.argval,)
    verbs = [word for word in step.opname.split("_") if word in ("LOAD", "STORE")]
    return [verb for verb, own in zip(verbs, names, strict=False) if own == name]
