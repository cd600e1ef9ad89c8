"""Everything that is decided once for a job, from the model, the flags and the first rows."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace

import onnx

from onnxseq.analysis.rounding import quantises_by_batch
from onnxseq.datasets.batches import ALONE
from onnxseq.datasets.chunks import Chunk
from onnxseq.datasets.inputs import (
    DATA,
    LENGTHS,
    MASK,
    Input,
    bind_inputs,
    expect_column,
    padded_inputs,
)
from onnxseq.datasets.lines import TEXT
from onnxseq.datasets.outputs import Output
from onnxseq.datasets.probe import probe
from onnxseq.datasets.text import TEXT_PAIR, Tokenizer
from onnxseq.errors import Error, InputError
from onnxseq.model.signature import leaves
from onnxseq.runtime.runner import Runner

BATCH_STEPS = 4096
_TELLING_NAME = r"mask|len|_ids$"
_CHUNK_RESULTS = 2**23  # numbers; a chunk is cut to about this many


@dataclass(frozen=True)
class Settings:
    """The flags that decide the output."""

    columns: dict[str, str] = field(default_factory=dict)
    batch_steps: int = BATCH_STEPS
    tokenizer: str | None = None
    max_tokens: int | None = None
    pool: str | None = None
    normalize: bool = False


@dataclass(frozen=True)
class Plan:
    inputs: list[Input]
    outputs: list[Output]
    sharing: str
    batch_steps: int
    tokenizer: Tokenizer | None
    texts: list[str]  # the columns that the tokenizer reads

    @property
    def columns(self) -> list[str]:
        return [*self.texts, *(x.column for x in self.inputs if x.column)]

    @property
    def absent_columns(self) -> list[str]:
        """Those that would have been read, had the first rows had them."""
        if self.tokenizer:
            return [] if self.texts[1:] or TEXT_PAIR in self.columns else [TEXT_PAIR]
        return [x.name for x in self.inputs if not x.column and x.name not in self.columns]

    @property
    def bare_column(self) -> str | None:
        """What a line is that is not an object."""
        needed = [*self.texts, *(x.column for x in self.inputs if x.column and x.kind == DATA)]
        return needed[0] if len(needed) == 1 else None

    def fit(self, chunks: Iterable[Chunk]) -> Iterator[Chunk]:
        """Cuts chunks until their results are small, since a step may give thousands of numbers."""
        shapes = [output.row_shape or () for output in self.outputs]
        per_step = sum(_numbers(shape) for shape in shapes if None in shape)
        per_row = sum(_numbers(shape) for shape in shapes if None not in shape)
        width = max(1, sum(_numbers(x.shape) for x in self.inputs if x.has_steps and x.column))
        for chunk in chunks:
            results = chunk.size(self.columns) // width * per_step + len(chunk) * per_row
            if results <= _CHUNK_RESULTS or len(chunk) == 1:
                yield chunk
            else:
                yield from self.fit([chunk[: len(chunk) // 2], chunk[len(chunk) // 2 :]])


def make_plan(
    model: onnx.ModelProto,
    runner: Runner,
    sample: Chunk,
    settings: Settings,
    note: Callable[[str], None],
) -> Plan:
    signature, columns = runner.signature, settings.columns
    if signature.mixes_batch:
        raise Error(
            "this model combines the sequences of a batch, so it has no result for each row. "
            "Give it one whole batch in an .npz file"
        )
    known = [port.name for port in leaves((signature.inputs, signature.outputs))]
    known += [TEXT, TEXT_PAIR] if settings.tokenizer else []
    if unknown := [name for name in columns if name not in known]:
        raise Error(f"--column: expected a name of {', '.join(known)}, got {unknown[0]}")
    returned = [port.name for port in leaves(signature.outputs)]
    if unnamed := [name for name in columns if not columns[name] and name not in returned]:
        raise Error(f"--column: expected a column after {unnamed[0]}=")
    unreadable = sample.unreadable()
    if 0 in unreadable and len(unreadable) > len(sample) / 2:  # Then it is another kind of file.
        hint = ". Plain text needs --tokenizer, and a JSON array needs a line for each element"
        hint = hint if "JSON" in unreadable[0] else ""
        raise InputError(f"{sample.path}, line {sample.place(0)[1]}: {unreadable[0]}{hint}")
    tokenizer, texts = None, []
    if settings.tokenizer:
        tokenizer = Tokenizer(settings.tokenizer, settings.max_tokens)
        pairs = TEXT_PAIR in columns or TEXT_PAIR in sample.names()
        tokenizer.check_room(pairs)
        for name in [TEXT, TEXT_PAIR][: 1 + pairs]:
            texts.append(columns.get(name, name))
            if pairs or not sample.has_bare_rows():
                expect_column(sample, texts[-1], name)
    inputs = bind_inputs(model, signature, sample, columns, tokenizer is not None)
    for x in inputs:
        if x.lead and not x.column and not re.search(_TELLING_NAME, x.name.lower()):
            note(f"{x.name} has no column and is used as {x.kind}, so it is made from {x.lead}")
    wanted = [port for port in leaves(signature.outputs) if columns.get(port.name) != ""]
    if odd := [port.name for port in wanted if port.dtype is None]:
        raise Error(f"output {odd[0]} is not a tensor: leave it out with --column {odd[0]}=")
    has_padding = any(x.capacity or (x.kind in (MASK, LENGTHS) and x.column) for x in inputs)
    if settings.pool and has_padding and len(padded := padded_inputs(inputs)) > 1:
        raise Error(
            f"--pool cannot tell whose padding to leave out: {' or '.join(sorted(padded))}. It "
            "takes such a model only with dynamic steps, and rows without masks or lengths"
        )
    outputs, sharing, reason = probe(runner, inputs, wanted)
    if sharing != ALONE and quantises_by_batch(model):
        sharing, reason = ALONE, "dynamic quantisation lets the rows of a batch affect each other"
    if reason:
        note(f"{reason}, so each row runs by itself")
    outputs = _finish(outputs, settings)
    return Plan(inputs, outputs, sharing, settings.batch_steps, tokenizer, texts)


def _finish(outputs: list[Output], settings: Settings) -> list[Output]:
    finished = []
    for output in outputs:
        name, kind = output.port.name, output.dtype.kind
        pool = settings.pool if output.time_axis is not None and kind in "biuf" else None
        output = replace(output, column=settings.columns.get(name, name), pool=pool)
        is_vectors = output.dtype.kind == "f" and len(output.shape or ()) > (
            output.time_axis is not None
        )
        is_last = bool(pool) or output.time_axis != len(output.shape or ()) - 1
        finished.append(replace(output, normalize=settings.normalize and is_vectors and is_last))
    has = ", ".join(f"{output.port.name} ({output.port})" for output in outputs)
    names = [output.column for output in finished]
    if not names or len(set(names)) != len(names):
        raise Error("--column: expected a column of its own for each output, and one at least")
    if settings.pool and not any(output.pool for output in finished):
        raise Error(f"--pool needs an output with steps, but the model gives {has}")
    if settings.normalize and not any(output.normalize for output in finished):
        raise Error(f"--normalize needs an output of vectors, but the model gives {has}")
    return finished


def _numbers(shape: tuple[int | None, ...]) -> int:
    """In one step. Other sizes that the model leaves open are a guess."""
    return math.prod(size or 1 for size in shape) * 256 ** max(shape.count(None) - 1, 0)
