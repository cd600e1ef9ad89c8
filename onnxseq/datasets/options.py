"""The options of a job, named as the flags are."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from onnxseq.batching.batcher import BATCH_STEPS
from onnxseq.batching.outputs import POOLS
from onnxseq.errors import Error
from onnxseq.runtime.backends.options import MAX_THREADS
from onnxseq.text.pipeline import positive


@dataclass(frozen=True)
class Settings:
    """Those that decide the output. Its repr is part of a job's identity, for resuming."""

    columns: Mapping[str, str] = field(default_factory=dict)
    batch_steps: int = BATCH_STEPS
    tokenizer: str | None = None
    max_tokens: int | None = None
    pool: str | None = None
    normalize: bool = False
    int8: bool = False
    revision: str | None = None
    prompt: str | None = None
    prompt_name: str | None = None
    dimensions: int | None = None
    encoding: str | None = None

    def __post_init__(self) -> None:
        _check_counts(batch_steps=self.batch_steps, max_tokens=self.max_tokens)
        if self.pool not in (None, *POOLS):
            raise Error(f"expected a pool of {', '.join(POOLS)}, got {self.pool!r}")
        try:
            "a".encode("utf-8" if self.encoding is None else self.encoding)
        except (LookupError, TypeError, ValueError):
            raise Error(f"expected an encoding such as cp1252, got {self.encoding!r}") from None

    def flag_among(self, *names: str) -> str | None:
        """The first of these that was given, as it is typed."""
        given = (name for name in names if getattr(self, name) not in (None, False))
        return next((f"--{name.replace('_', '-')}" for name in given), None)


@dataclass(frozen=True)
class Means:
    """Those that decide only how the work gets done."""

    backend: str = "auto"
    threads: int | None = None
    ray: str | None = None
    workers: int | None = None
    skip_bad_rows: bool = False

    def __post_init__(self) -> None:
        _check_counts(threads=self.threads, workers=self.workers)
        if (self.threads or 0) > MAX_THREADS:
            raise Error(f"expected threads from 1 to {MAX_THREADS}, got {self.threads}")
        if not isinstance(self.ray, str | None):
            raise Error(f"expected ray to be True, 'auto' or 'HOST:PORT', got {self.ray!r}")
        if self.workers and not self.ray:
            raise Error("--workers needs --ray. One process uses --threads")


def _check_counts(**counts: object) -> None:
    for name, count in counts.items():
        if count is not None:
            positive(count, name)
