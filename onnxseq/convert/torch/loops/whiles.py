"""Runs `while t < steps` as a loop with a count, by answering its comparison."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import FrameType
from typing import Any

from torch import SymInt

from onnxseq.convert.torch import internals, user_code
from onnxseq.convert.torch.loops.tracing import Loops, Revised
from onnxseq.errors import Error

# How far each comparison is from turning false.
_ROOM: dict[str, Callable[[Any, Any], Any]] = {
    "__lt__": lambda a, b: b - a,
    "__le__": lambda a, b: b - a + 1,
    "__gt__": lambda a, b: a - b,
    "__ge__": lambda a, b: a - b + 1,
}


class Whiles:
    def __init__(self, loops: Loops, strides: dict[str, int | None]) -> None:
        """`strides` outlasts a trace. It has, by line, how much room each round uses up."""
        self._loops, self._strides = loops, strides
        self._running: dict[tuple[FrameType, str], tuple[Any, Iterator[Any], Any]] = {}

    def take_on(self) -> None:
        """Raises if the module is in the test of a `while`, which is then no longer unrolled."""
        line = user_code.current_line()
        if line and line not in self._strides and user_code.in_while_test():
            raise self._revise(line, None)

    @contextmanager
    def answering(self) -> Iterator[None]:
        def comparing(name: str) -> Callable[[Any, Any], Any]:
            original = getattr(SymInt, name)

            def compare(a: Any, b: Any) -> Any:
                if (line := user_code.calling_line()) is None or line not in self._strides:
                    return original(a, b)
                return self._goes_on(sys._getframe(1), line, _ROOM[name](a, b))

            return compare

        with ExitStack() as stack:
            for name in _ROOM if self._strides else ():
                stack.enter_context(internals.replaced(SymInt, name, comparing(name)))
            stack.callback(self._running.clear)
            yield

    def _goes_on(self, frame: FrameType, line: str, room: Any) -> bool:
        stride = self._strides[line]
        if (frame, line) in self._running:
            first, rounds, index = self._running.pop((frame, line))
            if stride is None and (used := internals.fixed(first - room) or 0) > 0:
                raise self._revise(line, used)
            if stride is None or internals.fixed(first - room - stride * (index + 1)) != 0:
                raise Error(f"{line} does not count in even steps. Write it with `for` and `range`")
        elif stride is None:
            self._running[frame, line] = room, iter(()), 0
            return True
        else:
            count = room if stride == 1 else (room + stride - 1) // stride
            first, rounds = room, self._loops.rounds(count, lambda i: i, frame)
        if (index := next(rounds, None)) is not None:
            self._running[frame, line] = first, rounds, index
        return index is not None

    def _revise(self, line: str, stride: int | None) -> Revised:
        self._strides[line], self._loops.is_revised = stride, True
        return Revised()
