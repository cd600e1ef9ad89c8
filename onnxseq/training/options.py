"""Checks the options of a `Trainer`."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from onnxseq.errors import Error
from onnxseq.training.optimizers import SGD, AdamW


def optimizer_of(name: str, weight_decay: Any, momentum: Any, betas: Any, eps: Any) -> SGD | AdamW:
    if name not in ("adamw", "sgd"):
        raise Error(f"expected an optimizer of adamw or sgd, got {name!r}")
    usual_decay = 0.01 if name == "adamw" else 0.0
    decay = number("weight_decay", usual_decay if weight_decay is None else weight_decay)
    if name == "sgd":
        return SGD(number("momentum", momentum, below=1), decay)
    if np.shape(betas) != (2,):
        raise Error(f"expected betas to be two numbers, got {betas!r}")
    first, second = (number("betas", beta, below=1) for beta in betas)
    return AdamW((first, second), number("eps", eps, positive=True), decay)


def patterns(name: str, value: Any) -> list[str]:
    given = list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]
    if not all(isinstance(pattern, str) for pattern in given):
        raise Error(f"expected {name} to be a name or a list of names, got {value!r}")
    return given


def number(name: str, value: Any, *, below: float = math.inf, positive: bool = False) -> float:
    in_range = isinstance(value, int | float | np.number) and 0 <= value < below
    if not in_range or (positive and not value):
        least, most = "above 0" if positive else "0 or more", f", and below {below}"
        bounds = least + most * (below < math.inf)
        raise Error(f"expected {name} to be a number, {bounds}, got {value!r}")
    return float(value)


def whole(name: str, value: Any, least: int | None = 1) -> int:
    if not isinstance(value, int | np.integer) or (least is not None and value < least):
        bound = "" if least is None else f" of at least {least}"
        raise Error(f"expected {name} to be a whole number{bound}, got {value!r}")
    return int(value)
