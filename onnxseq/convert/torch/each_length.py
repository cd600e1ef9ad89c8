"""The variable of a comprehension over lengths, which takes all of their values at once."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import torch


def _method(function: Callable[[Any, Any], Any], reflected: bool = False) -> Any:
    return lambda a, b: EachLength.apply(function, *((b, a) if reflected else (a, b)))


class EachLength:
    def __init__(self, lengths: torch.Tensor) -> None:
        self.lengths = lengths

    @staticmethod
    def apply(function: Callable[..., torch.Tensor], *operands: Any) -> EachLength:
        def as_tensor(x: Any) -> torch.Tensor:
            if isinstance(x, EachLength):
                return x.lengths
            return x if isinstance(x, torch.Tensor) else torch.full((), x)

        return EachLength(function(*map(as_tensor, operands)))

    def item(self) -> EachLength:
        return self

    def __floor__(self) -> EachLength:
        return EachLength(self.lengths.floor().long())

    def __ceil__(self) -> EachLength:
        return EachLength(self.lengths.ceil().long())

    def __bool__(self) -> bool:
        raise TypeError("a length is tested in Python")

    __add__ = __radd__ = _method(operator.add)
    __mul__ = __rmul__ = _method(operator.mul)
    __sub__, __rsub__ = _method(operator.sub), _method(operator.sub, reflected=True)
    __floordiv__, __truediv__ = _method(operator.floordiv), _method(operator.truediv)
    __mod__ = _method(operator.mod)
