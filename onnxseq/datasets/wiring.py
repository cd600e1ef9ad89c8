"""How a job's columns meet the model. It is decided once, from the flags and the first rows."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import onnx

from onnxseq.analysis.roles import DATA, TYPES, Role, roles_for_rows
from onnxseq.batching.batcher import Batcher
from onnxseq.batching.batches import ALONE
from onnxseq.batching.cells import Shape
from onnxseq.batching.inputs import Input, padded_inputs
from onnxseq.batching.limits import most_steps
from onnxseq.datasets import made_up, pairs
from onnxseq.datasets.columns import bind_columns, in_another_case, token_input
from onnxseq.datasets.opening import Opened
from onnxseq.datasets.options import Settings
from onnxseq.datasets.read.chunks import Chunk
from onnxseq.datasets.read.lines import TEXT
from onnxseq.datasets.summary import Listener
from onnxseq.datasets.text_task import TextTask
from onnxseq.errors import Error, InputError
from onnxseq.model.signature import Port, Signature, leaves
from onnxseq.text.tokenizer import TEXT_PAIR, Tokenizer

_TELLING_NAME = r"mask|len|_ids$"  # Making up such an input surprises nobody.
_CHUNK_RESULTS = 2**23  # numbers; a chunk is cut to about this many
_ENDLESS = 2**40  # steps in a batch; more changes nothing, and would overflow


@dataclass(frozen=True)
class Wiring:
    batcher: Batcher
    reads: dict[str, str]  # the column of each input that has one
    writes: dict[str, str]  # the column of each output
    tokenizer: Tokenizer | None
    texts: dict[str, str]  # the columns of `text` and `text_pair`, which the tokenizer reads
    absent_columns: list[str]  # those that would have been read, had the first rows had them
    text_task: TextTask | None = None

    @property
    def columns(self) -> list[str]:
        """All that are read."""
        return [*self.texts.values(), *self.reads.values()]

    @property
    def made_up(self) -> dict[str, str]:
        absent = (x for x in self.batcher.inputs if not x.is_given)
        return {x.name: made_up.describe(x, self.tokenizer is not None) for x in absent}

    @property
    def bare_column(self) -> str | None:
        """What a line is that is not an object."""
        needed = [
            *self.texts.values(),
            *(self.reads[x.name] for x in self._read() if x.kind == DATA),
        ]
        return needed[0] if len(needed) == 1 else None

    def fit(self, chunks: Iterable[Chunk]) -> Iterator[Chunk]:
        """Cuts chunks until their results are small, since a step may give thousands of numbers."""
        shapes = [output.row_shape or () for output in self.batcher.outputs]
        per_step = sum(_numbers(shape) for shape in shapes if None in shape)
        per_row = sum(_numbers(shape) for shape in shapes if None not in shape)
        width = max(1, sum(_numbers(x.shape) for x in self._read() if x.has_steps))
        for chunk in chunks:
            results = chunk.size(self.columns) // width * per_step + len(chunk) * per_row
            if results <= _CHUNK_RESULTS or len(chunk) <= 1:
                yield chunk
            else:
                yield from self.fit([chunk[: len(chunk) // 2], chunk[len(chunk) // 2 :]])

    def _read(self) -> list[Input]:
        return [x for x in self.batcher.inputs if x.name in self.reads]


def wire(opened: Opened, sample: Chunk, settings: Settings, listener: Listener) -> Wiring:
    runner, model, task = opened.runner, opened.graph(), opened.text
    if runner.signature.mixes_batch:
        raise Error(
            "this model combines the sequences of a batch, so it has no result for each row. "
            "Give it one whole batch in an .npz file"
        )
    _check_kind_of_file(sample)
    roles = roles_for_rows(model)
    tokenizer = opened.tokenizer(settings.max_tokens) if opened.tokenizer else None
    names = [*(role.port.name for role in roles), *((TEXT, TEXT_PAIR) if tokenizer else ())]
    named: Mapping[str, str] = {**in_another_case(sample, names), **settings.columns}
    has_text = tokenizer is not None and (
        bool(settings.max_tokens) or not _has_only_ids(roles, sample, named)
    )
    if task and has_text:
        named = pairs.columns_for(task, sample, named)
    texts = pairs.text_columns(sample, named) if has_text else {}
    task = task and task.for_rows(len(texts))
    _check_names(runner.signature, named, tokenizer is not None, task)
    inputs, reads = bind_columns(model, roles, sample, named, has_text)
    knows_types = has_text
    if tokenizer and not has_text:
        knows_types, separator = pairs.separator_of(tokenizer)
        inputs = [replace(x, separator=separator) if x.kind == TYPES else x for x in inputs]
        if flag := settings.flag_among("prompt", "prompt_name"):
            raise Error(f"{flag} needs rows of text, and these hold ids")
    _check_pooling(inputs, settings)
    wanted, writes = _wanted_outputs(runner.signature, named, task, sample, listener)
    batcher = Batcher.of(model, runner, inputs, wanted)
    batcher = replace(batcher, batch_steps=min(settings.batch_steps, _ENDLESS))
    batcher = _for_task(batcher, task) if task else _reduced(batcher, settings, listener)

    if tokenizer and has_text:
        tokenizer = _within_the_limit(tokenizer, opened, model, inputs, settings, listener)
        tokenizer.check_room(TEXT_PAIR in texts)
        optional = [] if TEXT_PAIR in texts or TEXT_PAIR in named else [TEXT_PAIR]
        if optional:
            widths = [y.width for y in batcher.outputs if y.shape is not None]
            pairs.check_alone(sample, texts[TEXT], widths, listener.warn)
    else:
        tokenizer, optional = None, [x.name for x in inputs if not x.is_given]
    _note_surprises(batcher, listener)
    for doubt in made_up.doubts_about_positions(model, batcher):
        listener.warn(doubt)
    for doubt in () if knows_types else made_up.doubts_about_types(batcher, sample, reads):
        listener.warn(doubt)
    absent = [name for name in optional if name not in (*texts.values(), *reads.values())]
    return Wiring(batcher, reads, writes, tokenizer, texts, absent, task)


def _within_the_limit(
    tokenizer: Tokenizer,
    opened: Opened,
    model: onnx.ModelProto,
    inputs: Sequence[Input],
    settings: Settings,
    listener: Listener,
) -> Tokenizer:
    """A text model knows its limit, and any other has to be tried."""
    most = None if opened.text else most_steps(model, opened.runner, inputs, tokenizer.most)
    if not (most and opened.tokenizer):
        return tokenizer
    say = listener.warn if settings.max_tokens else listener.note
    say(f"the model takes at most {most:,} tokens, so longer texts are cut to that")
    return opened.tokenizer(most)


def _for_task(batcher: Batcher, task: TextTask) -> Batcher:
    if task.settings.runs_alone and batcher.sharing != ALONE:
        batcher = replace(batcher, sharing=ALONE, why_alone="the model's rows affect each other")
    return replace(batcher, shared_feeds=task.feeds)


def _has_only_ids(roles: Sequence[Role], sample: Chunk, named: Mapping[str, str]) -> bool:
    """Then a tokenizer serves only to tell the texts of a pair apart."""
    ids, is_text_meant = token_input(roles), {TEXT, TEXT_PAIR} & {*named, *sample.names()}
    return not is_text_meant and named.get(ids, ids) in sample.names()


def _check_pooling(inputs: Sequence[Input], settings: Settings) -> None:
    has_padding = any(x.capacity or x.marks_their_padding for x in inputs)
    if settings.pool and has_padding and len(padded := padded_inputs(inputs)) > 1:
        raise Error(
            f"--pool cannot tell whose padding to leave out: {' or '.join(sorted(padded))}. It "
            "takes such a model only with dynamic steps, and rows without masks or lengths"
        )


def _note_surprises(batcher: Batcher, listener: Listener) -> None:
    for x in batcher.inputs:
        if not x.is_given and not re.search(_TELLING_NAME, x.name.lower()):
            listener.note(
                f"{x.name} has no column and is used as {x.kind}, so it is made from {x.lead}"
            )
    if batcher.why_alone:
        listener.note(f"{batcher.why_alone}, so each row runs by itself")


def _check_names(
    signature: Signature, named: Mapping[str, str], takes_text: bool, task: TextTask | None
) -> None:
    returned = [*(task.names if task else ()), *(port.name for port in leaves(signature.outputs))]
    known = [port.name for port in leaves(signature.inputs)] + list(dict.fromkeys(returned))
    known += [TEXT, TEXT_PAIR] if takes_text else []
    for name, column in named.items():
        if name not in known:
            raise Error(f"--column: expected a name of {', '.join(known)}, got {name}")
        if not column and name not in (*returned, TEXT_PAIR):
            raise Error(f"--column: expected a column after {name}=")


def _check_kind_of_file(sample: Chunk) -> None:
    """If the first line and most others are unreadable, they are not just bad rows."""
    unreadable = sample.unreadable()
    if 0 in unreadable and len(unreadable) > len(sample) / 2:
        hint = ". Plain text needs --tokenizer, and a JSON array needs a line for each element"
        hint = hint if "JSON" in unreadable[0] else ""
        raise InputError(f"{sample.bad_row(0, None, unreadable[0])}{hint}")


def _wanted_outputs(
    signature: Signature,
    named: Mapping[str, str],
    task: TextTask | None,
    sample: Chunk,
    listener: Listener,
) -> tuple[list[Port], dict[str, str]]:
    """Those that the model has to give, and the column of each result that is written."""
    ports = list(leaves(signature.outputs))
    names = [port.name for port in ports]
    if task:  # The graph's own outputs are written only on request.
        names = [*task.names, *(name for name in names if name in named)]
    columns = {name: named.get(name, name) for name in names if named.get(name) != ""}
    for name in sample.names() if task else ():  # Labelled rows are usual, and need no flag.
        if name in columns and name not in named:
            columns[name] = f"predicted_{name}"
            listener.note(f"the rows have a column {name}, so the model's is {columns[name]}")
    needed = (
        {task.output, *(name for name in columns if name not in task.names)} if task else columns
    )
    wanted = [port for port in ports if port.name in needed]
    if odd := [port.name for port in wanted if port.dtype is None]:
        raise Error(f"output {odd[0]} is not a tensor: leave it out with --column {odd[0]}=")
    if not columns or len(set(columns.values())) != len(columns):
        raise Error("--column: expected a column of its own for each output, and one at least")
    return wanted, columns


def _reduced(batcher: Batcher, settings: Settings, listener: Listener) -> Batcher:
    outputs = batcher.outputs
    reduced = [output.reduced(settings.pool, settings.normalize) for output in outputs]
    has = ", ".join(f"{output.name} ({output.port})" for output in outputs)
    if settings.pool and not any(output.pool for output in reduced):
        raise Error(f"--pool needs an output with steps, but the model gives {has}")
    if settings.normalize and not any(output.normalize for output in reduced):
        raise Error(f"--normalize needs an output of vectors, but the model gives {has}")
    for output in reduced:
        if output.normalize and (output.row_shape or ())[-1:] == (1,):
            listener.warn(f"{output.name} is a single score, so --normalize makes it 1 or -1")
    return replace(batcher, outputs=reduced)


def _numbers(shape: Shape) -> int:
    """In one step. Other sizes that the model leaves open are a guess."""
    return math.prod(size or 1 for size in shape) * 256 ** max(shape.count(None) - 1, 0)
