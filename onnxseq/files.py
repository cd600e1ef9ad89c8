"""Writing a file whole or not at all and never over an input, and named arrays in .npz files."""

from __future__ import annotations

import hashlib
import os
import re
import secrets
import shutil
import tokenize
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from filelock import lock_descriptor

from onnxseq.errors import Error

PathLike = str | os.PathLike[str]
ON_WINDOWS = os.name == "nt"  # It neither renames nor removes a file that is open or mapped.

_DAMAGED_NPZ = (
    *(zipfile.BadZipFile, zlib.error, EOFError, RuntimeError),  # the archive
    *(ValueError, TypeError, SyntaxError, tokenize.TokenError, MemoryError),  # an array's header
)


@contextmanager
def failing_to(verb: str, name: object) -> Iterator[None]:
    """Turns what the system refuses into our error."""
    try:
        yield
    except OSError as error:
        raise Error(f"cannot {verb} {name}: {error.strerror or error}") from None


@contextmanager
def atomic_write(path: PathLike) -> Iterator[BinaryIO]:
    """A file that replaces `path` if the block succeeds, and leaves no trace otherwise.

    A process that is killed does leave its draft, which the next write removes.
    """
    try:
        if is_device(path):
            with Path(path).open("wb") as stream:
                yield stream
            return
        target = Path(path).resolve()
        for draft in _drafts(target):
            with suppress(OSError), draft.open("r+b") as left:
                if lock_descriptor(left.fileno(), blocking=False):  # Its writer is gone.
                    remove_locked(draft, left)
        draft, file = _new_draft(target)
        try:
            with file:
                yield file
                file.flush()
                os.fsync(file.fileno())
                if ON_WINDOWS:  # Elsewhere the lock lasts to the end.
                    file.close()
                elif target.exists():
                    shutil.copymode(target, draft)
                draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)
    except BrokenPipeError:
        raise
    except OSError as error:
        raise Error(f"cannot write {path}: {error.strerror or error}") from None


def remove_locked(path: Path, file: BinaryIO) -> None:
    """Removes and closes a file that we have locked, unless it has passed to someone else."""
    with file:
        if not ON_WINDOWS:
            path.unlink(missing_ok=True)
            return
    with suppress(PermissionError):  # Whoever has opened it since keeps it.
        path.unlink(missing_ok=True)


def refuse_to_overwrite(
    output: PathLike | None, *inputs: PathLike | None, weights_of: PathLike | None = None
) -> None:
    """Fails if writing `output` would destroy an input, under whichever name.

    `weights_of` names the model whose external data the inputs are.
    """
    if not output:
        return
    for target in (output, *_drafts(Path(os.path.realpath(output)))):
        for given in inputs:
            if given and _is_same_file(target, given):
                raise Error(
                    f"{target} holds the weights of {weights_of}, so name the output otherwise"
                    if weights_of
                    else f"the output would replace the input {given}"
                )


def is_device(path: PathLike) -> bool:
    """Or a pipe: something to write to that cannot be replaced."""
    return Path(path).exists() and not Path(path).is_file()


def hidden_beside(path: Path, suffix: str) -> Path:
    name = os.fsencode(path.name)
    stem = path.name if len(name) <= 200 else hashlib.sha256(name).hexdigest()
    return path.parent / f".{stem}.{suffix}"


def stamp(path: PathLike) -> tuple[str, int, int]:
    """What changes when a file does."""
    with failing_to("read", path):
        status = Path(path).stat()
    return str(Path(path).absolute()), status.st_size, status.st_mtime_ns


def read_arrays(path: PathLike) -> dict[str, np.ndarray]:
    """The arrays of an .npz file, never through pickle."""
    try:
        with failing_to("read", path), Path(path).open("rb") as file:
            # numpy takes any other file for a pickle, and skips the checksum of a shortened array.
            with zipfile.ZipFile(file) as archive:
                if damaged := archive.testzip():
                    raise zipfile.BadZipFile(f"Bad CRC-32 for file {damaged!r}")
                names = [name for name in archive.namelist() if name.endswith(".npy")]
            file.seek(0)
            with np.load(file, allow_pickle=False) as members:
                arrays = {name.removesuffix(".npy"): members[name] for name in names}
        if others := [name for name, array in arrays.items() if isinstance(array, bytes)]:
            raise ValueError(f"{others[0]} is not an array")
    except _DAMAGED_NPZ as error:
        is_pickle = "Object arrays" in str(error)
        cause = "it holds pickled objects, which are never loaded" if is_pickle else error
        raise Error(f"cannot read {path} as an .npz file: {cause}") from None
    return arrays


def write_arrays(file: BinaryIO, arrays: Mapping[str, np.ndarray]) -> None:
    """As an .npz file. Text is stored as such, since numpy would pickle objects."""
    # These would be taken for savez's own parameters. zipfile ends a member's name at a NUL.
    keys = {name: f"{name}.npy\0" for name in ("file", "allow_pickle")}
    plain: dict[str, Any] = {
        keys.get(name, name): array.astype(str) if array.dtype == object else array
        for name, array in arrays.items()
    }
    np.savez(file, **plain)


def _is_same_file(one: PathLike, other: PathLike) -> bool:
    try:
        return Path(one).is_file() and Path(one).samefile(other)
    except OSError:  # Reading or writing it will say why.
        return False


def _drafts(target: Path) -> list[Path]:
    """Those of live writers, and those of killed ones."""
    pattern = re.compile(re.escape(hidden_beside(target, "").name) + r"([0-9a-f]{8}\.)?part")
    try:
        with os.scandir(target.parent) as entries:
            named = [entry for entry in entries if pattern.fullmatch(entry.name)]
        return [Path(entry) for entry in named if entry.is_file(follow_symlinks=False)]
    except OSError:  # A folder may let us write and not list.
        return []


def _new_draft(target: Path) -> tuple[Path, BinaryIO]:
    """Locked for as long as it is open, which tells other writers that it is in use."""
    while True:
        draft = hidden_beside(target, f"{secrets.token_hex(4)}.part")
        file = draft.open("xb")
        with suppress(OSError):  # Where there are no locks, nobody removes a draft either.
            lock_descriptor(file.fileno())
        if draft.exists():
            return draft, file
        file.close()  # Another writer came before the lock, and took it for a dead one's.
