"""Changes to environment variables that the caller's program must not be left with."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

Environment = Mapping[str, str | None]


def set_environment(values: Environment) -> None:
    for name, value in values.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value


@contextmanager
def restoring(*names: str) -> Iterator[Environment]:
    """Gives their values, and puts those back afterwards."""
    before = {name: os.environ.get(name) for name in names}
    try:
        yield before
    finally:
        set_environment(before)
