"""How a job's columns meet the model. It is decided once, from the flags and the first rows."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace

import onnx

from onnxseq.analysis.roles import DATA
from onnxseq.batching.batcher import BATCH_STEPS, Batcher
from onnxseq.batching.cells import Shape
from onnxseq.batching.inputs import Input, padded_inputs
from onnxseq.batching.outputs import Output
from onnxseq.datasets.columns import bind_columns, expect_column
from onnxseq.datasets.read.chunks import Chunk
from onnxseq.datasets.read.lines import TEXT
from onnxseq.errors import Error, InputError
from onnxseq.model.signature import Port, Signature, leaves
from onnxseq.runtime.runner import Runner
from onnxseq.text.tokenizer import TEXT_PAIR, Tokenizer

_TELLING_NAME = r"mask|len|_ids$"  # Making up such an input surprises nobody.
_CHUNK_RESULTS = 2**23  # numbers; a chunk is cut to about this many


@dataclass(frozen=True)
class Settings:
    """The flags that decide the output. Its repr is part of a job's identity, for resuming."""

    columns: dict[str, str] = field(default_factory=dict)
    batch_steps: int = BATCH_STEPS
    tokenizer: str | None = None
    max_tokens: int | None = None
    pool: str | None = None
    normalize: bool = False


@dataclass(frozen=True)
class Wiring:
    batcher: Batcher
    reads: dict[str, str]  # the column of each input that has one
    writes: dict[str, str]  # the column of each output
    tokenizer: Tokenizer | None
    texts: list[str]  # the columns that the tokenizer reads

    @property
    def columns(self) -> list[str]:
        """All that are read."""
        return [*self.texts, *self.reads.values()]

    @property
    def absent_columns(self) -> list[str]:
        """Those that would have been read, had the first rows had them."""
        if self.tokenizer:
            optional = [] if self.texts[1:] else [TEXT_PAIR]
        else:
            optional = [x.name for x in self.batcher.inputs if not x.is_given]
        return [name for name in optional if name not in self.columns]

    @property
    def bare_column(self) -> str | None:
        """What a line is that is not an object."""
        needed = [*self.texts, *(self.reads[x.name] for x in self._read() if x.kind == DATA)]
        return needed[0] if len(needed) == 1 else None

    def fit(self, chunks: Iterable[Chunk]) -> Iterator[Chunk]:
        """Cuts chunks until their results are small, since a step may give thousands of numbers."""
        shapes = [output.row_shape or () for output in self.batcher.outputs]
        per_step = sum(_numbers(shape) for shape in shapes if None in shape)
        per_row = sum(_numbers(shape) for shape in shapes if None not in shape)
        width = max(1, sum(_numbers(x.shape) for x in self._read() if x.has_steps))
        for chunk in chunks:
            results = chunk.size(self.columns) // width * per_step + len(chunk) * per_row
            if results <= _CHUNK_RESULTS or len(chunk) == 1:
                yield chunk
            else:
                yield from self.fit([chunk[: len(chunk) // 2], chunk[len(chunk) // 2 :]])

    def _read(self) -> list[Input]:
        return [x for x in self.batcher.inputs if x.name in self.reads]


def wire(
    model: onnx.ModelProto,
    runner: Runner,
    sample: Chunk,
    settings: Settings,
    note: Callable[[str], None],
) -> Wiring:
    if runner.signature.mixes_batch:
        raise Error(
            "this model combines the sequences of a batch, so it has no result for each row. "
            "Give it one whole batch in an .npz file"
        )
    _check_names(runner.signature, settings)
    _check_kind_of_file(sample)
    tokenizer, texts = _tokenizer(sample, settings)
    inputs, reads = bind_columns(model, sample, settings.columns, tokenizer is not None)
    for x in inputs:
        if not x.is_given and not re.search(_TELLING_NAME, x.name.lower()):
            note(f"{x.name} has no column and is used as {x.kind}, so it is made from {x.lead}")
    wanted, writes = _wanted_outputs(runner.signature, settings)
    has_padding = any(x.capacity or x.marks_their_padding for x in inputs)
    if settings.pool and has_padding and len(padded := padded_inputs(inputs)) > 1:
        raise Error(
            f"--pool cannot tell whose padding to leave out: {' or '.join(sorted(padded))}. It "
            "takes such a model only with dynamic steps, and rows without masks or lengths"
        )
    batcher = Batcher.of(model, runner, inputs, wanted)
    if batcher.why_alone:
        note(f"{batcher.why_alone}, so each row runs by itself")
    outputs = _reduced(batcher.outputs, settings)
    batcher = replace(batcher, outputs=outputs, batch_steps=settings.batch_steps)
    return Wiring(batcher, reads, writes, tokenizer, texts)


def _check_names(signature: Signature, settings: Settings) -> None:
    returned = [port.name for port in leaves(signature.outputs)]
    known = [port.name for port in leaves(signature.inputs)] + returned
    known += [TEXT, TEXT_PAIR] if settings.tokenizer else []
    for name, column in settings.columns.items():
        if name not in known:
            raise Error(f"--column: expected a name of {', '.join(known)}, got {name}")
        if not column and name not in returned:
            raise Error(f"--column: expected a column after {name}=")


def _check_kind_of_file(sample: Chunk) -> None:
    """If the first line and most others are unreadable, they are not just bad rows."""
    unreadable = sample.unreadable()
    if 0 in unreadable and len(unreadable) > len(sample) / 2:
        hint = ". Plain text needs --tokenizer, and a JSON array needs a line for each element"
        hint = hint if "JSON" in unreadable[0] else ""
        raise InputError(f"{sample.bad_row(0, None, unreadable[0])}{hint}")


def _tokenizer(sample: Chunk, settings: Settings) -> tuple[Tokenizer | None, list[str]]:
    """And the columns that it reads."""
    if not settings.tokenizer:
        return None, []
    tokenizer = Tokenizer.from_file(settings.tokenizer, settings.max_tokens)
    pairs = TEXT_PAIR in settings.columns or TEXT_PAIR in sample.names()
    tokenizer.check_room(pairs)
    texts = {name: settings.columns.get(name, name) for name in [TEXT, TEXT_PAIR][: 1 + pairs]}
    if pairs or not sample.has_bare_rows():
        for name, column in texts.items():
            expect_column(sample, column, name)
    return tokenizer, list(texts.values())


def _wanted_outputs(signature: Signature, settings: Settings) -> tuple[list[Port], dict[str, str]]:
    """And the column of each."""
    wanted = [port for port in leaves(signature.outputs) if settings.columns.get(port.name) != ""]
    if odd := [port.name for port in wanted if port.dtype is None]:
        raise Error(f"output {odd[0]} is not a tensor: leave it out with --column {odd[0]}=")
    columns = {port.name: settings.columns.get(port.name, port.name) for port in wanted}
    if not wanted or len(set(columns.values())) != len(wanted):
        raise Error("--column: expected a column of its own for each output, and one at least")
    return wanted, columns


def _reduced(outputs: Sequence[Output], settings: Settings) -> list[Output]:
    reduced = [output.reduced(settings.pool, settings.normalize) for output in outputs]
    has = ", ".join(f"{output.name} ({output.port})" for output in outputs)
    if settings.pool and not any(output.pool for output in reduced):
        raise Error(f"--pool needs an output with steps, but the model gives {has}")
    if settings.normalize and not any(output.normalize for output in reduced):
        raise Error(f"--normalize needs an output of vectors, but the model gives {has}")
    return reduced


def _numbers(shape: Shape) -> int:
    """In one step. Other sizes that the model leaves open are a guess."""
    return math.prod(size or 1 for size in shape) * 256 ** max(shape.count(None) - 1, 0)
