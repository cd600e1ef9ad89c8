"""What a `TextModel` can be made from, and getting a name's files from Hugging Face."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from pathlib import Path

from onnxseq.errors import Error
from onnxseq.extras import require
from onnxseq.files import PathLike

ONNX_FILES = ("onnx/model.onnx", "model.onnx")
#: Patterns in which `*` takes any characters. A module's weights lie in a folder such as 2_Dense.
SMALL_FILES = ("*.json", "*vocab*.txt", "*merges.txt", "*.model", "[0-9]*/model.safetensors")
ONNX_WEIGHTS = tuple(f"{name}{end}" for name in ONNX_FILES for end in ("", "?data*"))
TORCH_WEIGHTS = ("model*.safetensors", "0_*/model*.safetensors")

_FILE_SUFFIX = r"\.(onnx|ort|pb|t7|th|net|dat|bigdl|model|bin|pt|pth|safetensors|npz|json|gz|zip)"


def is_name(source: PathLike) -> bool:
    """Whether it is one to look up. A path that exists comes first."""
    return (
        isinstance(source, str)
        and re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", source, re.ASCII) is not None
        and re.search(f"{_FILE_SUFFIX}$", source, re.IGNORECASE) is None
        and not os.path.lexists(source)
    )


def is_name_or_folder(source: PathLike) -> bool:
    return is_name(source) or os.path.isdir(source)  # noqa: PTH112 (`Path("")` is a folder)


def download(name: str, revision: str | None, patterns: Sequence[str]) -> Path:
    """The folder with them. Offline, it is what the Hugging Face cache has."""
    hub = require("huggingface_hub", "text", "A model's name")
    try:
        return Path(hub.snapshot_download(name, revision=revision, allow_patterns=list(patterns)))
    except Exception as error:  # Those of the hub, of its HTTP client and of the disk.
        raise Error(
            f"cannot read {name}: there is no such file or folder, and Hugging Face gives "
            f"{type(error).__name__}: {' '.join(str(error).split())}"
        ) from None
