"""What the server refuses at once, so that its memory is bounded."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from onnxseq.text.engine import BATCH_TOKENS

HELD_BODIES = 32  # of the largest size, in all requests together
BODY_SECONDS = 30  # for a body to arrive


@dataclass(frozen=True)
class Limits:
    body_bytes: int = 8 * 2**20
    texts: int = 2048  # in one request, as at OpenAI
    queue: int = 16384  # texts
    batch_tokens: int = BATCH_TOKENS


class Refusal(Exception):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


class Room:
    """One request takes at most half of what is left, so large ones leave room for small ones."""

    def __init__(self, size: int, unit: str) -> None:
        self._size, self._unit, self.used = size, unit, 0

    @contextmanager
    def taken(self, amount: int) -> Iterator[None]:
        if self.used and amount > (self._size - self.used + 1) // 2:
            raise Refusal(429, f"the queue is full, with {self.used:,} {self._unit}: try again")
        self.used += amount
        try:
            yield
        finally:
            self.used -= amount
