"""The one place where a job opens its model and chooses its tokenizer."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import onnx

from onnxseq.datasets.options import Settings
from onnxseq.datasets.text_task import TextTask
from onnxseq.errors import Error
from onnxseq.extras import require
from onnxseq.files import stamp
from onnxseq.model.protos import serialize
from onnxseq.model.reading import ModelSource, read_model
from onnxseq.runtime.runner import Runner
from onnxseq.text.model import TextModel, pipeline_of
from onnxseq.text.pipeline import Pipeline
from onnxseq.text.settings import SETTINGS_KEY
from onnxseq.text.sources import is_name_or_folder
from onnxseq.text.tokenizer import Tokenizer

Model = ModelSource | TextModel


@dataclass(frozen=True)
class Opened:
    source: ModelSource
    runner: Runner
    #: Makes the tokenizer, cutting to that many tokens or, for None, to its own limit.
    tokenizer: Callable[[int | None], Tokenizer] | None
    other_files: list[str]  # read besides the model's own, so never to be overwritten
    text: TextTask | None = None

    def graph(self) -> onnx.ModelProto:
        return read_model(self.source, external_data=False)

    def identity(self) -> object:
        """Changes with anything here that could change a result."""
        content = b"" if self.runner.stamps else self.runner.portable_source()
        digest = hashlib.sha256(content.encode() if isinstance(content, str) else content)
        files = [*self.runner.stamps, *map(stamp, self.other_files)]
        return files, digest.hexdigest(), self.runner.backend, self.text and self.text.settings


def open_model(model: Model, settings: Settings, backend: str, threads: int | None) -> Opened:
    if isinstance(model, TextModel):
        if settings.revision:
            raise Error("a revision goes with a model's name, not with a TextModel")
        own = pipeline_of(model)
        return _open_text(own.unchanged_path(), own.settings.max_tokens, settings, backend, threads)
    if isinstance(model, str | os.PathLike) and is_name_or_folder(model):
        return _open_text(model, None, settings, backend, threads)
    if SETTINGS_KEY in {e.key for e in read_model(model, external_data=False).metadata_props}:
        return _open_text(model, None, settings, backend, threads)
    if flag := settings.flag_among("int8", "revision", "prompt", "prompt_name", "dimensions"):
        raise Error(f"{flag} needs a text model: a name, a folder, or what `export` made of one")
    if settings.max_tokens and not settings.tokenizer:
        raise Error("--max-tokens needs --tokenizer")
    runner = Runner(model, backend, threads)
    if path := settings.tokenizer:
        require("tokenizers", "text", "--tokenizer")
        return Opened(model, runner, partial(Tokenizer.from_file, path), [path])
    return Opened(model, runner, None, [])


def _open_text(
    source: ModelSource, most: int | None, settings: Settings, backend: str, threads: int | None
) -> Opened:
    """The job runs the file by itself, on any backend and machine. The pipeline only says how."""
    if flag := settings.flag_among("tokenizer", "pool"):
        raise Error(f"a text model brings its own tokenizer and pooling, so leave out {flag}")
    with TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        path = Path(folder, "model.onnx") if isinstance(source, onnx.ModelProto) else source
        if isinstance(source, onnx.ModelProto):
            Path(path).write_bytes(serialize(source))
        pipeline = Pipeline(path, settings.int8, 1, settings.revision, settings.max_tokens or most)
        task = TextTask.of(pipeline, settings)
        model = pipeline.path if pipeline.path.parent != Path(folder) else source
        del pipeline
    given = [os.fspath(path)] if Path(path).is_file() else []
    return Opened(model, Runner(model, backend, threads), lambda most: task.tokenizer, given, task)
