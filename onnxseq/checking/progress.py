"""The line on standard error that says what a long job is doing."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

if TYPE_CHECKING:
    from tqdm import tqdm

_T = TypeVar("_T")


class Progress:
    """Quiet until it is shown."""

    def __init__(self) -> None:
        self._line: tqdm[Any] | None = None

    def __enter__(self) -> Progress:
        return self

    def __exit__(self, *failure: object) -> None:
        if self._line is not None:
            self._line.close()

    def show(self, in_logs_too: bool = False) -> None:
        """On a terminal, once the work has taken half a second."""
        from tqdm import tqdm

        self._line = tqdm(
            bar_format="[{elapsed}] {desc}",
            disable=False if in_logs_too else None,
            leave=False,
            delay=0 if in_logs_too else 0.5,
            mininterval=0,
            miniters=0,
        )

    def stage(self, text: str) -> None:
        if self._line is not None:
            self._line.set_description_str(text, refresh=False)
            self._line.update()

    def over(self, items: Sequence[_T], text: str) -> Iterator[_T]:
        for number, item in enumerate(items, 1):
            self.stage(f"{text}, {number} of {len(items)}")
            yield item


QUIET = Progress()
