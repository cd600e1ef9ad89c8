"""Sizes as polynomials in symbols, which stand for the inputs' sizes and for what is unknown."""

from __future__ import annotations

from collections.abc import Hashable
from functools import lru_cache
from typing import Any

import sympy

Size = Any  # a sympy expression, always expanded


def number(value: int) -> Size:
    return sympy.Integer(int(value))


def fixed(size: Size) -> int | None:
    return int(size) if size.is_Integer else None


@lru_cache(maxsize=4096)
def product(*sizes: Size | int) -> Size:
    return sympy.expand(sympy.Mul(*sizes))


@lru_cache(maxsize=4096)
def quotient(size: Size, divisor: Size) -> Size | None:
    """None unless the division is exact, whatever the symbols are."""
    if divisor == 0:
        return None
    top, bottom = sympy.fraction(sympy.cancel(size / divisor))
    return sympy.expand(top) if bottom == 1 and top.is_integer else None


class Algebra:
    """The symbols, their values in one run, and the equations that every run satisfies."""

    def __init__(self) -> None:
        self._symbols: dict[Hashable, Size] = {}
        self._seen: dict[Size, Size] = {}
        self._solved: dict[Size, Size] = {}
        self.limits: set[int] = set()  # the numbers that a size is cut to

    def symbol(self, key: Hashable, seen: int, **assumptions: bool) -> Size:
        """The same key gives the same symbol."""
        if key not in self._symbols:
            self._symbols[key] = sympy.Symbol(f"n{len(self._seen):06}", integer=True, **assumptions)
            self._seen[self._symbols[key]] = number(seen)
        return self.simplest(self._symbols[key])

    def seen(self, size: Size) -> int:
        return int(size.xreplace(self._seen))

    def simplest(self, size: Size) -> Size:
        while not size.free_symbols.isdisjoint(self._solved):
            size = sympy.expand(size.xreplace(self._solved))
        return size

    def equate(self, a: Size, b: Size) -> Size:
        """Notes that the model fails unless the two are equal."""
        a, b = self.simplest(a), self.simplest(b)
        if a != b and self.seen(a) == self.seen(b) != 0:
            top, bottom = sympy.fraction(sympy.cancel(a / b))
            zero = sympy.expand(top - bottom)
            for unknown in sorted(zero.free_symbols, key=str, reverse=True):  # The newest first.
                factor = zero.coeff(unknown)
                solution = quotient(sympy.expand(factor * unknown - zero), factor)
                # A factor that was 0 in the run leaves the other one open.
                if solution is not None and not solution.has(unknown) and self.seen(factor):
                    self._solved[unknown] = solution
                    break
        return self.simplest(a)

    def least(self, a: Size, b: Size) -> Size:
        if (b - a).is_nonnegative or (a - b).is_nonnegative:
            return a if (b - a).is_nonnegative else b
        self.limits.update(int(size) for size in (a, b) if size.is_Integer)
        sign = {"nonnegative": True} if a.is_nonnegative and b.is_nonnegative else {}
        return self.symbol(("least", frozenset((a, b))), min(self.seen(a), self.seen(b)), **sign)

    def not_negative(self, size: Size) -> Size:
        if size.is_nonnegative or size.is_nonpositive:
            return size if size.is_nonnegative else number(0)
        return self.symbol(("not negative", size), max(self.seen(size), 0), nonnegative=True)
