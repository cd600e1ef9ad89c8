"""A folder's transformer as ONNX, through transformers, for a model that publishes no such file."""

from __future__ import annotations

import inspect
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from onnx_ir.passes.common import RemoveUnusedNodesPass

from onnxseq.checking.compare import TOLERANCE, compare
from onnxseq.errors import CheckFailed, Error
from onnxseq.extras import require
from onnxseq.runtime.runner import Runner
from onnxseq.text.settings import IDS, LOGITS, MASK, TYPES, Settings
from onnxseq.text.whole_graph import STATES

_SAFELY = {"trust_remote_code": False, "local_files_only": True}
_CLASSES = {
    "embed": "AutoModel",
    "classify": "AutoModelForSequenceClassification",
    "tag": "AutoModelForTokenClassification",
}
_LONGEST_CHECK = 1024  # steps


def tokenizer_in(folder: Path) -> tuple[str, bool]:
    """As a tokenizer.json, and whether the model is given type ids."""
    with _transformers("read the tokenizer") as transformers:
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder, **_SAFELY)
        if len(tokenizer) <= len(tokenizer.all_special_ids):  # It makes one up.
            raise Error(f"{folder} has no tokenizer.json, and no other vocabulary")
        return tokenizer.backend_tokenizer.to_str(), TYPES in tokenizer.model_input_names


def export_transformer(folder: Path, settings: Settings, with_types: bool, path: Path) -> None:
    if not any(folder.glob("model*.safetensors")):
        raise Error(
            f"{folder} has no onnx/model.onnx for this task and no model.safetensors, and pickled "
            "weights are never loaded"
        )
    torch = require("torch", "transformers", "A model without an ONNX file")
    with _transformers("export the model") as transformers:
        model = _load(transformers, folder, settings)
        takes = inspect.signature(model.forward).parameters
        names = [IDS, MASK, *[TYPES] * (with_types and TYPES in takes)]

        class Transformer(torch.nn.Module):  # type: ignore[name-defined]
            def __init__(self) -> None:
                super().__init__()
                self.model = model

            def forward(self, *tensors: Any) -> Any:
                return self.model(**dict(zip(names, tensors, strict=True)), return_dict=True)[
                    result
                ]

        result, module = STATES if settings.task == "embed" else LOGITS, Transformer().eval()
        example = _batch(names, settings, [min(11, settings.capacity), 3, 2])
        program = torch.onnx.export(
            module,
            tuple(map(torch.from_numpy, example.values())),
            dynamic_shapes=(({0: "batch", 1: "steps"},) * len(names),),
            input_names=names,
            output_names=[result],
            optimize=False,
            verbose=False,
        )
        _optimise(program, {name for name, _ in module.named_parameters(remove_duplicate=False)})
        _expect_free_sizes(program.exported_program, settings)
        program.save(path, external_data=True)
        del program
        runner, longest = Runner(path, "portable"), min(settings.capacity, _LONGEST_CHECK)
        for lengths in ([1], [2, 2], [5, 1, 37, 8], [longest]):
            feeds = _batch(names, settings, np.minimum(lengths, longest).tolist())
            with torch.no_grad():
                expected = module(*map(torch.from_numpy, feeds.values())).numpy()
            [got] = runner.run_all(feeds)
            _expect_same(got, expected, feeds[MASK] if expected.ndim == 3 else None)


def _load(transformers: Any, folder: Path, settings: Settings) -> Any:
    stored, _ = transformers.PretrainedConfig.get_config_dict(folder)
    is_t5 = settings.task == "embed" and stored.get("model_type") in ("t5", "mt5", "umt5")
    name = "AutoModelForTextEncoding" if is_t5 else _CLASSES[settings.task]
    if name in (stored.get("auto_map") or ()):
        raise Error("the model has no ONNX file and needs its own code, which onnxseq never runs")
    model, found = getattr(transformers, name).from_pretrained(
        folder,
        use_safetensors=True,
        dtype="float32",
        attn_implementation="eager",  # A config may name a kernel to download.
        output_loading_info=True,
        **_SAFELY,
    )
    unread = ("pooler.",) if settings.task == "embed" else ()
    if missing := sorted(key for key in found["missing_keys"] if not key.startswith(unread)):
        raise Error(f"the model's weights lack {missing[0]}, which would be random")
    model.config.use_cache = False
    return model


def _optimise(program: Any, parameters: set[str]) -> None:
    """As inputs, parameters are not folded, or merged where equal, so they train as PyTorch's."""
    graph, given = program.model.graph, list(program.model.graph.inputs)
    graph.inputs.extend(w for name, w in graph.initializers.items() if name in parameters)
    program.optimize()
    graph.inputs[:] = given
    RemoveUnusedNodesPass()(program.model)


def _expect_free_sizes(program: Any, settings: Settings) -> None:
    """The exporter fixes or bounds a size that Python code branches on, and says nothing."""
    name = program.graph_signature.user_inputs[0]
    batch, steps = next(node for node in program.graph.nodes if node.name == name).meta["val"].shape
    for what, size, most in (("texts", batch, 2**20), ("tokens", steps, settings.capacity - 1)):
        known = program.range_constraints.get(size.node.expr) if hasattr(size, "node") else None
        if known is None or known.lower > 2 or known.upper < most:
            raise Error(f"the model's export holds only for {known or size} {what}")


def _batch(names: list[str], settings: Settings, lengths: list[int]) -> dict[str, np.ndarray]:
    mask = np.arange(max(lengths)) < np.array(lengths)[:, np.newaxis]
    ids = np.random.default_rng(0).integers(0, settings.vocabulary, mask.shape)
    made = {IDS: np.where(mask, ids, settings.pad_id), MASK: mask, TYPES: 0 * ids}
    return {name: made[name].astype(np.int64) for name in names}


def _expect_same(got: np.ndarray, expected: np.ndarray, mask: np.ndarray | None) -> None:
    """A few features of a transformer's states are large, and their rounding reaches the others."""
    if mask is not None and got.shape == expected.shape:
        got, expected = got[mask == 1], expected[mask == 1]
    scale = max(float(np.abs(expected).max()), 1)
    if problem := compare("its result", got / scale, expected / scale, TOLERANCE).problem:
        raise CheckFailed(f"the exported model differs from PyTorch's: {problem}")


@contextmanager
def _transformers(purpose: str) -> Iterator[Any]:
    """The package, kept quiet, with its errors turned into ours."""
    disabled = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        transformers = require("transformers", "transformers", "A model without an ONNX file")
        had_bars = transformers.logging.is_progress_bar_enabled()
        transformers.logging.disable_progress_bar()
        try:
            with warnings.catch_warnings(action="ignore"):
                yield transformers
        finally:
            if had_bars:
                transformers.logging.enable_progress_bar()
    except Error:
        raise
    except Exception as error:
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise Error(f"transformers cannot {purpose}: {cause}") from error
    finally:
        logging.disable(disabled)
