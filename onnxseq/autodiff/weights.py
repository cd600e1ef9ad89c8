"""Which of a model's initializers are its weights."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np
import onnx_ir as ir

from onnxseq.autodiff.registry import is_float
from onnxseq.autodiff.sweep import Path
from onnxseq.model.for_training import Notes
from onnxseq.model.nodes import is_learned


def weights_of(
    model: ir.Model, outputs: Iterable[ir.Value], *, and_frozen: bool = False
) -> list[ir.Value]:
    """The float initializers that act on `outputs`, less scalars, masks and running statistics."""
    frozen = set(() if and_frozen else Notes.of(model.metadata_props).frozen)
    candidates = [value for value in model.graph.initializers.values() if may_be_weight(value)]
    acting = Path(model.graph, candidates, outputs).values
    return [value for value in candidates if value in acting and value.name not in frozen]


def may_be_weight(value: ir.Value) -> bool:
    return is_float(value) and not _is_plain_scalar(value) and not _is_setting(value)


def _is_plain_scalar(value: ir.Value) -> bool:
    return not (value.shape and len(value.shape)) and not is_learned(value)


def _is_setting(value: ir.Value) -> bool:
    settings = {"BatchNormalization": (3, 4), "Resize": (1, 2), "Pow": (1,), "Pad": (2,)}
    is_mask = value.const_value is not None and np.isinf(value.const_value.numpy()).any()
    only_sets = all(position in settings.get(node.op_type, ()) for node, position in value.uses())
    return bool(is_mask) or (only_sets and not is_learned(value))
