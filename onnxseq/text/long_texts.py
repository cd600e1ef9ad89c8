"""Drops the part of a long text that truncation would, before it costs anything.

A tokenizer works through all of a text first, and takes quadratic memory for a pair.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import cache

Text = str | tuple[str, ...]  # one, or a pair

# Tokens this far from a cut are those of the whole text. WordPiece looks 100 characters ahead.
_MARGIN = 128
# In characters for each token that is needed.
_CHEAP, _COUNTED = 8, 64


class Shortener:
    """Gives a text that truncation turns into the same tokens."""

    def __init__(self, count: Callable[[str], int], most: int, direction: str) -> None:
        self._count, self._needed, self._direction = cache(count), most + _MARGIN, direction

    def __call__(self, text: Text) -> Text:
        if isinstance(text, str):
            return text if len(text) <= _CHEAP * self._needed else self._part(text, self._needed)
        short, long = sorted(map(len, text))
        is_cheap = short <= self._needed and long <= _CHEAP * self._needed
        return text if is_cheap else self._pair(*text)

    def _pair(self, first: str, second: str) -> tuple[str, str]:
        """The longer one gets the odd token, so it has to stay the longer."""
        parts = [self._part(text, self._needed) for text in (first, second)]
        counts = list(map(self._count, parts))
        if min(counts) >= self._needed:
            longer = int(not self._is_longer(first, second))
            parts[longer] = self._part((first, second)[longer], counts[1 - longer] + 1)
        return parts[0], parts[1]

    def _is_longer(self, first: str, second: str) -> bool:
        """Of two that are both huge, characters decide."""
        if min(len(first), len(second)) > _COUNTED * self._needed:
            return len(first) > len(second)
        if len(first) < len(second):
            count = self._count(first)
            return count > self._count(self._part(second, count + _MARGIN))
        count = self._count(second)
        return self._count(self._part(first, count + _MARGIN)) > count

    def _part(self, text: str, needed: int) -> str:
        """Its kept end with that many tokens or somewhat more, or else all of it."""
        width = needed
        while width < len(text):
            part = text[-width:] if self._direction == "left" else text[:width]
            if (count := self._count(part)) >= needed:
                return part
            width = int(width * min(1.25 * needed / max(count, 1), 8))
        return text
