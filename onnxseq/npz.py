"""Named arrays in a .npz file, never through pickle."""

from __future__ import annotations

import tokenize
import zipfile
import zlib
from collections.abc import Mapping
from typing import BinaryIO

import numpy as np

from onnxseq.errors import Error
from onnxseq.files import PathLike


def read_arrays(path: PathLike | BinaryIO) -> dict[str, np.ndarray]:
    try:
        with zipfile.ZipFile(path) as archive:
            arrays = {}
            for name in archive.namelist():
                if name.endswith(".npy"):
                    with archive.open(name) as member:
                        arrays[name[:-4]] = np.lib.format.read_array(member, allow_pickle=False)
                        member.read(1)  # The checksum is verified at the end of the member.
    except OSError as error:
        raise Error(f"cannot read {path}: {error.strerror or error}") from None
    except (
        zipfile.BadZipFile,
        zlib.error,
        ValueError,
        EOFError,
        RuntimeError,
        SyntaxError,
        tokenize.TokenError,
        MemoryError,
    ) as error:
        cause = (
            "it holds pickled objects, which are never loaded" if "pickle" in str(error) else error
        )
        raise Error(f"cannot read {path} as an .npz file: {cause}") from None
    return arrays


def write_arrays(file: BinaryIO, arrays: Mapping[str, np.ndarray]) -> None:
    with zipfile.ZipFile(file, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                array = array.astype(str) if array.dtype == object else array
                np.lib.format.write_array(member, array, allow_pickle=False)
