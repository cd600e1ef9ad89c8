"""Adding up a job's parts, which may come in any order."""

from __future__ import annotations

from bisect import insort

from onnxseq.datasets.read.chunks import BadRow
from onnxseq.datasets.scoring import BadRowError, Part
from onnxseq.datasets.summary import MOST_LISTED, Listener, Summary


class Tally:
    def __init__(
        self, summary: Summary, listener: Listener, total: int | None, skip_bad_rows: bool
    ) -> None:
        self.listener = listener
        self._summary, self._total, self._skip_bad_rows = summary, total, skip_bad_rows
        self._listed: list[tuple[tuple[int, ...], BadRow]] = []

    def start(self, resumed_rows: int = 0, restarted: bool = False) -> None:
        self._summary.resumed_rows = resumed_rows
        if restarted:
            self.listener.note(
                "the model, the inputs or the flags have changed, so the job starts again"
            )
        if resumed_rows:
            self.listener.note(f"resuming after {resumed_rows:,} rows")
        self.listener.start(self._summary, self._total)

    def add(self, part: Part, rank: tuple[int, ...] = ()) -> None:
        """`rank` is its place in the output, if parts do not come in order."""
        summary = self._summary
        for bad in part.bad_rows:
            if not self._skip_bad_rows:
                raise BadRowError(str(bad))
            self.listener.note(f"skipped {bad}")
            insort(self._listed, (rank, bad), key=lambda entry: entry[0])
            del self._listed[MOST_LISTED:]
        if part.bad_rows:
            summary.bad_rows = [bad for _, bad in self._listed]
        summary.rows += part.rows
        summary.cut_texts += part.cut_texts
        summary.blank_lines += part.blank_lines
        summary.bad_row_count += len(part.bad_rows)
