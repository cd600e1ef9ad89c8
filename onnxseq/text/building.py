"""From a model's folder to one packed and checked file, and from that to a saved one."""

from __future__ import annotations

import gc
import shutil
import warnings
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx

from onnxseq.analysis.rounding import quantises_by_batch
from onnxseq.api.pack import pack_and_report
from onnxseq.checking.compare import compare
from onnxseq.checking.progress import Progress
from onnxseq.errors import CannotCheck, Error
from onnxseq.files import ON_WINDOWS, PathLike
from onnxseq.model.external_data import ExternalData
from onnxseq.model.reading import read_model
from onnxseq.model.saving import Destination
from onnxseq.model.weight_store import WeightStore
from onnxseq.runtime.feeds import Feeds
from onnxseq.runtime.runner import Runner
from onnxseq.text import exporting
from onnxseq.text.recipe import Recipe
from onnxseq.text.samples import SENTENCES
from onnxseq.text.settings import IDS, MASK, TOKENIZER_KEY, TYPES, Settings
from onnxseq.text.sources import ONNX_FILES
from onnxseq.text.tokenizer import Tokenizer
from onnxseq.text.whole_graph import result_among, whole_graph


def onnx_file_in(folder: Path, recipe: Recipe) -> Path | None:
    for path in (parent / name for parent in (recipe.folder, folder) for name in ONNX_FILES):
        if path.exists():
            outputs = read_model(path, external_data=False).graph.output
            if result_among([y.name for y in outputs], recipe.task):
                return path
    return None


def build(folder: Path, path: Path, int8: bool) -> None:
    """`path` is in a folder of its own, which also takes the drafts."""
    recipe, drafts = Recipe(folder), path.with_name("drafts")
    source = onnx_file_in(folder, recipe)
    drafts.mkdir(exist_ok=True)
    content, with_types = _tokenizer(recipe, source)
    tokenizer = recipe.adjusted(content)
    Tokenizer(tokenizer, None, name=f"the tokenizer in {folder}")
    settings = recipe.settings(tokenizer)
    if source is None:
        source = drafts / "transformer.onnx"
        with Progress() as progress:
            progress.show()
            progress.stage("exporting")
            exporting.export_transformer(recipe.folder, settings, with_types, source)
    with WeightStore() as store:
        model = whole_graph(store.read(source), recipe, settings)
        sample = _sample(model, tokenizer, settings)
        settings = replace(settings, runs_alone=_mixes_rows(model, sample))
        _describe(model, settings, tokenizer)
        # Weights in a file of their own are mapped, so the model opens sooner and in less memory.
        Destination(drafts / path.name, model, store.external, apart=True).write(model)
    _pack(drafts / path.name, path, sample, int8)
    if ON_WINDOWS:  # Graphs are cycles, and hold maps of the drafts' weights.
        gc.collect()
    shutil.rmtree(drafts, ignore_errors=True)


def files_unless_int8(path: Path) -> list[Path]:
    """Those of a saved model, or none if it is quantised already."""
    model = read_model(path, external_data=False)
    Settings.of(_metadata(model), path)
    is_int8 = any(node.op_type.endswith("Int8") for node in model.graph.node)
    return [] if is_int8 else [path, *ExternalData(model, path).files]


def quantise(saved: Path, path: Path) -> None:
    model = read_model(saved, external_data=False)
    metadata = _metadata(model)
    sample = _sample(model, metadata[TOKENIZER_KEY], Settings.of(metadata, saved))
    del model
    _pack(saved, path, sample, int8=True)


def save(source: Path, settings: Settings, path: PathLike) -> None:
    with WeightStore() as store:
        model = store.read(source)
        _describe(model, settings, _metadata(model)[TOKENIZER_KEY])
        Destination(path, source, store.external, apart=False).write(model)


def _tokenizer(recipe: Recipe, source: Path | None) -> tuple[str | bytes, bool]:
    """An ONNX file says for itself whether it takes type ids."""
    for folder in (recipe.folder, source.parent) if source else ():
        if (path := folder / "tokenizer.json").is_file():
            return path.read_bytes(), True
    return exporting.tokenizer_in(recipe.folder)


def _pack(source: Path, path: Path, sample: Feeds, int8: bool) -> None:
    _, report = pack_and_report(
        source, path, sample, int8=int8, verbose=True, timed=False, with_weights=False
    )
    for node, why in report.left[:1]:
        warnings.warn(f"the model is slower than it could be. {node}: {why}", stacklevel=2)


def _sample(model: onnx.ModelProto, tokenizer: str, settings: Settings) -> Feeds:
    """Quantising is judged on text, where it loses less than on random ids."""
    takes_pairs = settings.task == "classify" and len(settings.labels) == 1
    halves = [
        (" ".join(text.split()[:5]), SENTENCES[i - i % 2]) for i, text in enumerate(SENTENCES)
    ]
    ids, types, _ = Tokenizer(tokenizer, settings.max_tokens).encode(
        halves if takes_pairs else SENTENCES
    )
    if not ids.lengths.all():
        raise CannotCheck("could not check the model: its tokenizer finds no token in English text")
    padded = ids.to_padded(settings.pad_id)
    mask = np.arange(padded.shape[1]) < ids.lengths[:, np.newaxis]
    feeds = {IDS: padded, MASK: mask.astype(np.int64), TYPES: types.to_padded()}
    return {x.name: feeds[x.name] for x in model.graph.input if x.name in feeds}


def _mixes_rows(model: onnx.ModelProto, sample: Feeds) -> bool:
    """Whether padding or other rows reach a result, as in a model that takes no mask."""
    runner, row = Runner(model, "portable"), sample[MASK].sum(1).argmin()
    steps = sample[MASK][row].sum()
    alone = runner.run_all({name: x[row : row + 1, :steps] for name, x in sample.items()})[0]
    try:
        together = runner.run_all(sample)[0][row : row + 1, : alone.shape[1]]
    except Error:  # Its batch is fixed at 1.
        return True
    return quantises_by_batch(model) or bool(compare("", together, alone).problem)


def _describe(model: onnx.ModelProto, settings: Settings, tokenizer: str) -> None:
    onnx.helper.set_model_props(model, _metadata(model) | settings.metadata(tokenizer))


def _metadata(model: onnx.ModelProto) -> dict[str, str]:
    return {entry.key: entry.value for entry in model.metadata_props}
