"""Which column each of a model's inputs is read from."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

import onnx

from onnxseq.analysis.roles import DATA, Role
from onnxseq.batching.inputs import Input, bind_inputs
from onnxseq.datasets.read.chunks import Chunk
from onnxseq.datasets.read.tables import Table
from onnxseq.errors import InputError
from onnxseq.model.signature import Port


def bind_columns(
    model: onnx.ModelProto,
    roles: Sequence[Role],
    sample: Chunk,
    named: Mapping[str, str],
    tokenized: bool,
) -> tuple[list[Input], dict[str, str]]:
    """The inputs, and the column of each that has one. `named` are those that the user chose.

    `sample` is the first rows, which show what columns there are and how deep they nest.
    """
    names = sample.names()
    data = [role.port for role in roles if role.kind == DATA]
    ranks: dict[str, int | None] = {token_input(roles): 1} if tokenized else {}
    columns, is_bare = {}, len(data) == 1 and sample.has_bare_rows()
    for role in roles:
        name = role.port.name
        is_made = role.kind != DATA and name not in named and (tokenized or name not in names)
        if is_made or name in ranks:
            continue
        columns[name] = column = named.get(name, name)
        bare = is_bare and role.kind == DATA and name not in named
        if not bare:
            expect_column(sample, column, name)
        ranks[name] = sample.depth(column, bare) if len(sample) else None
    return bind_inputs(model, roles, ranks), columns


def expect_column(sample: Chunk, column: str, name: str, advice: str = "") -> None:
    names = sample.names()
    if column not in names and (names or len(sample)):
        raise InputError(
            f"{sample.path} lacks column {column}. It has: {', '.join(names) or 'no names'}. "
            f"Name the one to use with --column {name}=COLUMN"
            + (", or read text with --tokenizer" if "text" in names and name != "text" else "")
            + advice
            + (f". {sample.advice_on_header(column)}" if isinstance(sample, Table) else "")
        )


def in_another_case(sample: Chunk, wanted: Iterable[str]) -> dict[str, str]:
    """The columns of a spreadsheet that are headed `Text` or `TEXT` for `text`."""
    header = sample.names() if isinstance(sample, Table) else []
    alike = {name: [c for c in header if c.lower() == name.lower()] for name in wanted}
    return {name: found[0] for name, found in alike.items() if found != [name] and len(found) == 1}


def token_input(roles: Sequence[Role]) -> str:
    ports = [role.port for role in roles if role.kind == DATA]
    ids = [port.name for port in ports if _may_hold_ids(port)]
    if "input_ids" in ids or len(ids) == 1:
        return "input_ids" if "input_ids" in ids else ids[0]
    takes = ", ".join(f"{port.name} ({port})" for port in ports)
    raise InputError(f"--tokenizer needs a model with one input of token ids, but it takes {takes}")


def _may_hold_ids(port: Port) -> bool:
    is_whole = port.dtype is not None and port.dtype.kind in "iu"
    return is_whole and len(port.shape or ()) in ((1,) if port.ragged else (1, 2))
