"""A function for each kind of node."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

_Rule = TypeVar("_Rule")


class RuleTable(dict[str, _Rule]):
    def rule(self, *kinds: str) -> Callable[[_Rule], _Rule]:
        """Enters the decorated function under each of `kinds`."""

        def enter(function: _Rule) -> _Rule:
            self.update(dict.fromkeys(kinds, function))
            return function

        return enter
