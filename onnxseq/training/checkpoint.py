"""Checkpoints: a .npz file of the state, with a JSON header."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field

import numpy as np

from onnxseq.errors import Error
from onnxseq.files import PathLike, atomic_write, read_arrays, write_arrays
from onnxseq.ragged import describe

FORMAT, VERSION = "onnxseq checkpoint", 1
_HEADER = "header"


@dataclass
class Progress:
    """How far a call of `fit` has come."""

    plan: dict[str, int]  # what decides its batches and masks: a resumed call must have the same
    history: list[dict[str, float]] = field(default_factory=list)  # of the finished epochs
    batches: int = 0  # done in the current epoch
    total: float = 0.0  # of their losses, each times its count
    count: float = 0.0


def save(path: PathLike, state: Mapping[str, np.ndarray], progress: Progress | None) -> None:
    header = {
        "format": FORMAT,
        "version": VERSION,
        "names": list(state),
        "fit": progress and asdict(progress),
    }
    arrays = {str(index): array for index, array in enumerate(state.values())}
    with atomic_write(path) as file:
        write_arrays(
            file, {_HEADER: np.frombuffer(json.dumps(header).encode(), np.uint8), **arrays}
        )


def read(path: PathLike) -> tuple[dict[str, np.ndarray], Progress | None]:
    arrays = read_arrays(path)
    try:
        header = json.loads(arrays[_HEADER].tobytes())
        if header["format"] != FORMAT:
            raise ValueError(header["format"])
        if header["version"] != VERSION:
            raise Error(
                f"{path} has checkpoint format {header['version']!r}, which needs a newer onnxseq"
            )
        state = {name: arrays[str(index)] for index, name in enumerate(header["names"])}
        progress = header["fit"] and _progress(**header["fit"])
    except (KeyError, TypeError, ValueError, AttributeError, RecursionError):
        raise Error(f"{path} is not an onnxseq checkpoint, or is damaged") from None
    return state, progress


def fitted(
    path: PathLike, state: dict[str, np.ndarray], like: Mapping[str, np.ndarray]
) -> dict[str, np.ndarray]:
    # A learned scale that an earlier export folded into a constant starts as it is now.
    state = {n: a for n, a in like.items() if a.size == 1 and a.dtype.kind == "f"} | state
    for name in (*like, *state):
        has, needs = (describe(side[name]) if name in side else "nothing" for side in (state, like))
        if has != needs:
            raise Error(
                f"{path} is of another model, optimizer or set of frozen weights: "
                f"for {name} it has {has}, and this trainer has {needs}"
            )
    return {name: np.require(state[name], requirements=["C", "A", "W"]) for name in like}


def _progress(plan: dict, history: list, batches: int, total: float, count: float) -> Progress:
    if batches < 0:
        raise ValueError(batches)
    epochs = [{key: float(value) for key, value in epoch.items()} for epoch in history]
    return Progress(dict(plan), epochs, int(batches), float(total), float(count))
