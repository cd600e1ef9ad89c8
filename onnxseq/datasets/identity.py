"""Whether a job is the one that left a journal or a folder unfinished."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from dataclasses import fields, make_dataclass
from importlib.metadata import version

from onnxseq.analysis.roles import POSITIONS
from onnxseq.datasets.opening import Opened
from onnxseq.datasets.options import Settings
from onnxseq.datasets.read.sources import PARQUET, Source
from onnxseq.datasets.wiring import Wiring
from onnxseq.files import failing_to, stamp

_RECORDS = 2  # The version of journals and receipts, and of where chunks end.
_FIRST_SETTINGS = ("columns", "batch_steps", "tokenizer", "max_tokens", "pool", "normalize")


def identity(opened: Opened, sources: Sequence[Source], settings: Settings) -> str:
    """Changes with anything that could change a row of the output, or where chunks end."""
    files = [(_stamp(source), source[1:]) for source in sources]
    versions = _RECORDS, version("onnxseq"), _arrow_version(sources)
    return _digest(*versions, opened.identity(), files, settings)


def earlier_identities(
    opened: Opened, sources: Sequence[Source], settings: Settings, wiring: Wiring
) -> list[str]:
    """What 0.1.0 called this job, unless its rows could differ from today's."""
    has_new_flag = settings.flag_among(*{f.name for f in fields(settings)} - {*_FIRST_SETTINGS})
    makes_positions = any(x.kind == POSITIONS and not x.is_given for x in wiring.batcher.inputs)
    if has_new_flag or makes_positions or opened.text or not opened.runner.stamps:
        return []
    flags = make_dataclass("Settings", _FIRST_SETTINGS)(
        *(getattr(settings, name) for name in _FIRST_SETTINGS)
    )
    files = [*map(stamp, opened.other_files), *map(_stamp, sources)]
    kinds = [(source.kind, source.constants) for source in sources]
    model = opened.runner.stamps, opened.runner.backend
    return [_digest("0.1.0", _arrow_version(sources), *model, files, kinds, flags)]


def _stamp(source: Source) -> tuple[str, int, int]:
    with failing_to("read", source.place.shown):
        return source.place.stamp()


def _arrow_version(sources: Sequence[Source]) -> str | None:
    return version("pyarrow") if any(source.kind == PARQUET for source in sources) else None


def _digest(*facts: object) -> str:
    return hashlib.sha256(ascii(facts).encode()).hexdigest()
