"""The inputs that have no column: what they get, and when that may be wrong."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

import onnx

from onnxseq.analysis.dataflow import Dataflow
from onnxseq.analysis.roles import LENGTHS, MASK, POSITIONS, TYPES
from onnxseq.batching.batcher import Batcher
from onnxseq.batching.inputs import Input
from onnxseq.datasets.pairs import look_like_pairs
from onnxseq.datasets.read.chunks import SOME_TEXTS, Chunk


def describe(x: Input, tokenized: bool) -> str:
    if x.kind == POSITIONS:
        return f"counted from {x.first_position}"
    if x.kind in (MASK, LENGTHS):
        return f"from the length of {x.lead}"
    if tokenized:
        return "by the tokenizer"
    return "zeros" if x.separator is None else f"1 after the first id {x.separator}"


def doubts_about_positions(model: onnx.ModelProto, batcher: Batcher) -> Iterator[str]:
    for x in batcher.inputs:
        if x.kind != POSITIONS or x.is_given:
            continue
        advice = f"If that is wrong, give the rows a column {x.name}"
        sizes = [table.dims[0] for table in Dataflow(model).tables_of(x.name)]
        if x.first_position:
            yield f"{x.name} counts from 2, since its table is laid out as RoBERTa's. {advice}"
        elif any(size % 8 == 2 for size in sizes):
            yield (
                f"{x.name} counts from 0, but a model with {sizes[0]} positions often counts "
                f"from 2, as RoBERTa does. {advice}"
            )


def doubts_about_types(batcher: Batcher, sample: Chunk, reads: Mapping[str, str]) -> Iterator[str]:
    """Of rows of ids, where no tokenizer tells the two texts of a pair apart."""
    by_name = {x.name: x for x in batcher.inputs}
    for x in batcher.inputs:
        if x.kind != TYPES or x.is_given or x.id_limit == 1 or not len(sample):
            continue
        lead = by_name[str(x.lead)]
        ids = sample[:SOME_TEXTS].cells(reads[lead.name], True, lead.shape, lead.dtype, {})
        if look_like_pairs(ids) or any(output.width == 1 for output in batcher.outputs):
            yield (
                f"{x.name} is made up as zeros, which is wrong for a pair of texts. "
                "Give the rows that column, or name the model's --tokenizer"
            )
