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
        self._minima: dict[Size, int] = {}
        #: The symbols that are a size over a number, rounded down.
        self.floors: dict[Size, tuple[Size, int]] = {}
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

    def is_nonnegative(self, size: Size) -> bool:
        """Whether that is sure."""
        if size.is_nonnegative or (size := self.simplest(size)).free_symbols.isdisjoint(
            self._minima
        ):
            return bool(size.is_nonnegative)
        raised = {x: x + least - int(bool(x.is_positive)) for x, least in self._minima.items()}
        return bool(sympy.expand(size.xreplace(raised)).is_nonnegative)

    def note_at_least(self, size: Size, least: int) -> None:
        """Notes that the model fails on less."""
        offset, symbol = self.simplest(size).as_coeff_Add()
        if not symbol.is_Symbol or not symbol.is_nonnegative or least <= offset:
            return
        self._minima[symbol] = max(int(least - offset), self._minima.get(symbol, 0))
        if symbol in self.floors:
            top, divisor = self.floors[symbol]
            self.note_at_least(top, self._minima[symbol] * divisor)

    def floor(self, size: Size, divisor: int) -> Size:
        """`size // divisor`. Strides that are taken one by one or all at once give one symbol."""
        offset, rest = self.simplest(size).as_coeff_Add()
        if (exact := quotient(rest, number(divisor))) is not None:
            return exact + offset // divisor
        if rest in self.floors:
            top, inner = self.floors[rest]
            return self.floor(top + offset * inner, inner * divisor)
        top = rest + offset % divisor
        if (key := ("floor", top, divisor)) not in self._symbols:
            sign = {"nonnegative": True} if self.is_nonnegative(top) else {}
            self.floors[self.symbol(key, self.seen(top) // divisor, **sign)] = top, divisor
        return self.simplest(self._symbols[key]) + offset // divisor

    def least(self, a: Size, b: Size) -> Size:
        if self.is_nonnegative(b - a) or self.is_nonnegative(a - b):
            return a if self.is_nonnegative(b - a) else b
        self.limits.update(int(size) for size in (a, b) if size.is_Integer)
        sign = {"nonnegative": True} if self.is_nonnegative(a) and self.is_nonnegative(b) else {}
        return self.symbol(("least", frozenset((a, b))), min(self.seen(a), self.seen(b)), **sign)

    def not_negative(self, size: Size) -> Size:
        if self.is_nonnegative(size) or size.is_nonpositive:
            return number(0) if size.is_nonpositive else size
        return self.symbol(("not negative", size), max(self.seen(size), 0), nonnegative=True)
