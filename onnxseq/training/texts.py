"""What a `Trainer` needs of a `TextModel`: batches from texts, and the trained model back."""

from __future__ import annotations

import dataclasses
import shutil
import tempfile
import weakref
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from onnxseq.errors import Error, InputError
from onnxseq.model.signature import Port, Signature, leaves
from onnxseq.ragged import Ragged
from onnxseq.runtime.feeds import Feeds
from onnxseq.text.model import TextModel, listed_texts, pipeline_of
from onnxseq.text.settings import EMBEDDING, IDS, LOGITS, MASK, PROMPT_TOKENS, TYPES
from onnxseq.training.contrastive import PAIRS
from onnxseq.training.data import DataSet, Examples
from onnxseq.training.losses import CONTRASTIVE, TARGET
from onnxseq.training.text_labels import NO_LABEL, class_numbers, token_labels


class Texts:
    def __init__(self, model: TextModel, loss: object) -> None:
        self._pipeline, self._loss = pipeline_of(model), loss
        self.path, settings = self._pipeline.unchanged_path(), self._pipeline.settings
        self.threads = self._pipeline.threads
        if settings.runs_alone:
            raise Error("this text model cannot be trained: its rows affect each other in a batch")
        if settings.task == "embed" and loss == "cross_entropy":
            raise Error(f'a model that embeds has no classes: give it loss="{CONTRASTIVE}"')
        if settings.task != "embed" and loss == CONTRASTIVE:
            raise Error(f"the {CONTRASTIVE} loss is for a model that embeds")
        if len(settings.labels) == 1 and loss == "cross_entropy":
            raise Error('a model with one score has no classes: give loss="binary_cross_entropy"')
        self._tags = settings.task == "tag" and loss == "cross_entropy"
        self.output = EMBEDDING if settings.task == "embed" else LOGITS
        self.ignore_label = NO_LABEL if self._tags else None
        # As `embed` and `rerank` have it, and `classify` and `tag` do not.
        is_prompted = settings.task == "embed" or len(settings.labels) == 1
        self._prompt = self._pipeline.prompt(None, None) if is_prompted else ""

    def ready(self, source: onnx.ModelProto) -> None:
        """Refuses what cannot be trained, and notes a `max_tokens` that is not the file's."""
        if any(node.op_type.endswith("Int8") for node in source.graph.node):
            raise Error("int8 weights cannot be trained: load the TextModel without int8")
        metadata = {entry.key: entry.value for entry in source.metadata_props}
        own = self._pipeline.settings.metadata(self._pipeline.engine.tokenizer)
        onnx.helper.set_model_props(source, metadata | own)

    def data_set(self, signature: Signature, args: Sequence[Any]) -> TextSet:
        """`signature` is that of the model's inputs and the targets."""
        ports = {port.name: port for port in leaves(signature.inputs)}
        wanted = [port for name, port in ports.items() if name not in (IDS, MASK, TYPES)]
        if self._loss == CONTRASTIVE:
            sides, targets = _sides(args), None
        elif len(args) != 1 + len(wanted):
            raise InputError(f"expected texts and {len(wanted)} target(s), got {len(args)} in all")
        else:
            sides = [listed_texts(args[0], pairs=self._pipeline.settings.task == "classify")]
            targets = self._targets(signature, wanted, sides[0], args[1:]) if wanted else None
        sizes = [*map(len, sides), *([targets.size] if targets else [])]
        if len(set(sizes)) != 1 or not sizes[0]:
            raise InputError(f"expected as many examples, at least 1, in each input, got {sizes}")
        tokens = [self._pipeline.encode(side, self._prompt) for side in sides]
        columns = {IDS: [t.ids for t in tokens], TYPES: [t.types for t in tokens]}
        fixed = {}
        if unpooled := self._pipeline.unpooled_tokens(self._prompt):
            fixed[PROMPT_TOKENS] = np.array(unpooled, np.int64)
        taken = {name: column for name, column in columns.items() if name in ports}
        return TextSet(sizes[0], taken, self._pipeline.settings.pad_id, targets, fixed)

    def loaded(self, write: Callable[[Path], object]) -> TextModel:
        """The model that `write` makes a file of, which lasts for as long as it does."""
        folder = Path(tempfile.mkdtemp(prefix="onnxseq-"))
        try:
            write(folder / "model.onnx")
            model = TextModel(folder / "model.onnx", threads=self.threads)
        except BaseException:
            shutil.rmtree(folder, ignore_errors=True)
            raise
        weakref.finalize(pipeline_of(model), shutil.rmtree, folder, ignore_errors=True)
        return model

    def _targets(
        self, signature: Signature, ports: list[Port], texts: list[Any], args: Sequence[Any]
    ) -> DataSet:
        labels = self._pipeline.settings.labels
        if self._tags:
            ports = [Port(TARGET, np.dtype(np.int64), (None,), ragged=True)]
            args = [token_labels(self._pipeline.tokenizer, labels, texts, args[0])]
        elif self._loss == "cross_entropy":
            args = [class_numbers(labels, args[0])]
        elif len(labels) == 1 and ports[0].name == TARGET and ports[0].shape == (None, 1):
            args = [[y if np.ndim(y) else [y] for y in args[0]], *args[1:]]
        return DataSet(dataclasses.replace(signature, inputs=tuple(ports)), args)


@dataclasses.dataclass
class TextSet(Examples):
    """Tokens, for each side of a contrastive loss or else for the one list of texts."""

    size: int
    sides: Mapping[str, Sequence[Ragged]]
    pad_id: int
    targets: DataSet | None
    fixed: Feeds

    def batch(self, chosen: np.ndarray) -> Feeds:
        rows = {
            name: Ragged.from_sequences([side[i] for side in sides for i in chosen.tolist()])
            for name, sides in self.sides.items()
        }
        feeds = {name: x.to_padded(self.pad_id * (name == IDS)) for name, x in rows.items()}
        real = np.arange(feeds[IDS].shape[1]) < rows[IDS].lengths[:, np.newaxis]
        feeds[MASK] = real.astype(np.int64)
        if len(self.sides[IDS]) > 1:
            feeds[PAIRS] = np.array([len(chosen)])
        targets = self.targets.batch(chosen) if self.targets else {}
        if (lengths := targets.pop(f"{TARGET}_lengths", None)) is not None:
            targets[TARGET] = Ragged(targets[TARGET], lengths).to_padded(NO_LABEL)
        return feeds | targets | self.fixed


def _sides(args: Sequence[Any]) -> list[list[str]]:
    """From a list for each side, or from one list of pairs, triples or more."""
    if len(args) == 1 and not isinstance(args[0], str | Mapping):
        rows = list(args[0])
        if all(isinstance(row, tuple | list) and len(row) == len(rows[0]) for row in rows):
            args = list(zip(*rows, strict=True))
    if len(args) < 2:
        raise InputError(
            f"{CONTRASTIVE}: expected a list of texts for each side, or one list of pairs"
        )
    return [listed_texts(side) for side in args]
