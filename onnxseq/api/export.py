"""`export`."""

from __future__ import annotations

import os
import sys
from typing import Any

import onnx

from onnxseq.analysis.cases import Cases
from onnxseq.api.int8 import quantise_export
from onnxseq.checking.validate import verify
from onnxseq.convert.saved.files import is_saved_model
from onnxseq.errors import Error
from onnxseq.files import PathLike
from onnxseq.fusing.fuser import fuse_model
from onnxseq.model.constants import inlined
from onnxseq.model.reading import external_data_of, read_model
from onnxseq.model.saving import spare_weights, write_model
from onnxseq.model.signature import Signature
from onnxseq.nn.build import build
from onnxseq.nn.custom import as_layer
from onnxseq.runtime.feeds import Feeds, sample_feeds


def export(
    source: Any,
    args: tuple[Any, ...] | None = None,
    path: PathLike | None = None,
    *,
    kwargs: dict[str, Any] | None = None,
    weights: PathLike | None = None,
    inline: bool = False,
    int8: bool = False,
) -> onnx.ModelProto:
    """Builds the ONNX model of a layer, a PyTorch module, or a file that Torch7 or BigDL saved.

    An ONNX model as the source is taken as it is. `weights` is BigDL's separate weight file.
    `args` are example inputs, which fix ranks and types only. Given a `path`, the model is
    validated, also on other shapes, and written only if it passes. `inline` writes standard
    operators only, for runtimes that load no functions, and so gives up the native kernels.
    `int8` quantises the LSTM and GRU layers or, without any, the products with weights and the
    embedding tables, which is about two to three times as fast on the native kernels.
    """
    is_saved = is_saved_model(source)
    if weights is not None and not is_saved:
        raise Error("export: weights= is for a BigDL file, and the source is not one")
    if (torch := sys.modules.get("torch")) and isinstance(source, torch.nn.Module):
        from onnxseq.api.from_torch import export_module

        return export_module(source, args, path, kwargs, inline, int8)
    if kwargs:
        raise Error("export: only a PyTorch module takes kwargs")
    model = None
    if is_saved:
        from onnxseq.api.from_saved import export_saved

        spare_weights(path, [source, weights])
        if not int8:
            return export_saved(source, args, path, weights, inline)
        truth, must_run = export_saved(source, args, None, weights, inline=False), False
    elif isinstance(source, onnx.ModelProto | str | os.PathLike):
        spare_weights(path, external_data_of(source).files)
        truth, must_run = read_model(source), False
    else:
        built = build(as_layer(source), args)
        spare_weights(path, built.weight_files)
        truth, must_run = built.model, built.runs_user_code
        if not inline:
            model = fuse_model(truth, Cases(truth), _sample(truth, args)).model

    model = model or (inlined(truth) if inline and not int8 else truth)
    if path is not None or must_run:
        verify(model, args, truth)
    if int8:
        sample = _sample(truth, args)
        model = quantise_export(model, [] if sample is None else [sample], inline)
    if path is not None:
        write_model(model, path)
    return model


def _sample(model: onnx.ModelProto, args: tuple[Any, ...] | None) -> Feeds | None:
    return None if args is None else sample_feeds(Signature.of(model), args)
