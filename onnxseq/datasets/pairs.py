"""Which columns hold a row's texts. Scoring only one of a reranker's two fails without a sign."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from onnxseq.batching.cells import Cells
from onnxseq.datasets.columns import expect_column
from onnxseq.datasets.read.chunks import Chunk
from onnxseq.datasets.read.lines import TEXT
from onnxseq.datasets.text_task import TextTask
from onnxseq.errors import InputError
from onnxseq.text.tokenizer import TEXT_PAIR, Tokenizer

_FIRST = re.compile(r"(q|query|question|premise|anchor)(_?text)?|(sent(ence)?|text|question)_?[1a]")
_SECOND = re.compile(
    r"(d|doc|document|passage|context|answer|hypothesis|candidate|positive|text|sentence)(_?text)?"
    r"|(sent(ence)?|text|question)_?[2b]"
)
_SINGLE = re.compile(r"text|sentence|content|body|document|passage")
_MOST_SCORES = 4  # More are an embedding, or the classes of one text.


def text_columns(sample: Chunk, named: Mapping[str, str]) -> dict[str, str]:
    """Those of `text` and, if there is one, of `text_pair`."""
    columns = {TEXT: named.get(TEXT, TEXT)}
    if second := named.get(TEXT_PAIR, TEXT_PAIR if TEXT_PAIR in sample.names() else ""):
        columns[TEXT_PAIR] = second
    if second or not sample.has_bare_rows():
        pair = None if second else _named_as_pair(_with_text(sample))
        advice = pair and f". For pairs: {_flags(*pair)}"
        for name, column in columns.items():
            expect_column(sample, column, name, advice or "")
    return columns


def columns_for(task: TextTask, sample: Chunk, named: Mapping[str, str]) -> Mapping[str, str]:
    """`named`, and the columns that the user left out where their names leave no doubt."""
    if task.verb != "classify":
        if named.get(TEXT_PAIR):
            raise InputError(f"this model is to {task.verb} single texts, so leave out {TEXT_PAIR}")
        named = {**named, TEXT_PAIR: ""}
    if TEXT in named or (TEXT_PAIR in sample.names() and TEXT_PAIR not in named):
        return named
    first, second, single = (
        _matching(name, _with_text(sample)) for name in (_FIRST, _SECOND, _SINGLE)
    )
    has_text, prose = TEXT in sample.names(), _with_prose(sample)
    # A name with spaces is more likely the first row of a table that has no header.
    if not single and task.width != 1 and len(prose) == 1 and prose[0].isidentifier():
        single = prose
    if first and second and TEXT_PAIR not in named:
        if len(first) == len(second) == 1 and (task.width == 1 or not has_text):
            return {**named, TEXT: first[0], TEXT_PAIR: second[0]}
    elif len(single) == 1 and not has_text and single[0] != named.get(TEXT_PAIR):
        return {**named, TEXT: single[0]}
    return named


def check_alone(
    sample: Chunk, column: str, widths: Sequence[int], warn: Callable[[str], None]
) -> None:
    """Of a job that reads only `column`, and whose user has not said that it is meant.

    `widths` are those of the model's outputs.
    """
    if min(widths, default=_MOST_SCORES + 1) > _MOST_SCORES:
        return
    others = [name for name in _with_text(sample) if name != column]
    alone = f"To score {column} alone: --column {TEXT_PAIR}="
    for other in others:
        if pair := _named_as_pair([column, other]):
            raise InputError(
                f"{sample.path} has two texts in a row, {column} and {other}. "
                f"To score them as a pair: {_flags(*pair)}. {alone}"
            )
    prose = [name for name in _with_prose(sample) if name != column]
    if prose and (1 in widths or _FIRST.fullmatch(column.lower())):
        warn(
            f"the model gives scores, and column {prose[0]} is not read. "
            f"To score pairs: {_flags(column, prose[0])}. {alone}"
        )


def separator_of(tokenizer: Tokenizer) -> tuple[bool, int | None]:
    """Whether a pair's type ids follow from its ids, and the id after which they become 1."""
    ids, types, _ = tokenizer.encode([("a", "a"), ("", "")])
    pair, special = ids
    if not (kinds := types.values[: len(pair)]).any():
        return True, None
    first = int(np.argmax(kinds > 0))
    is_clear = first > 0 and pair[first - 1] in special and pair[first - 1] not in pair[: first - 1]
    return (
        (True, int(pair[first - 1])) if is_clear and (kinds[first:] == 1).all() else (False, None)
    )


def look_like_pairs(ids: Cells) -> bool:
    """Whether one id ends every row, padding aside, and some row has it earlier too."""
    whole = np.split(ids.values, ids.offsets[1:-1])
    rows = [trimmed for row in whole if len(trimmed := np.trim_zeros(row.reshape(-1), "b"))]
    return len({row[-1] for row in rows}) == 1 and any(row[-1] in row[1:-1] for row in rows)


def _with_text(sample: Chunk) -> list[str]:
    return [name for name in sample.names() if sample.texts(name)]


def _with_prose(sample: Chunk) -> list[str]:
    return [name for name in sample.names() if any(" " in t.strip() for t in sample.texts(name))]


def _named_as_pair(columns: Sequence[str]) -> tuple[str, str] | None:
    first, second = _matching(_FIRST, columns), _matching(_SECOND, columns)
    return (first[0], second[0]) if first and second else None


def _matching(name: re.Pattern[str], columns: Sequence[str]) -> list[str]:
    return [column for column in columns if name.fullmatch(column.lower())]


def _flags(first: str, second: str) -> str:
    return f"--column {TEXT}={first} --column {TEXT_PAIR}={second}"
