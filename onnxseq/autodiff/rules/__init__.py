"""Rules for the standard operators, by family. Importing this package registers them."""

from onnxseq.autodiff.rules import (
    control_flow,
    convolution,
    elementwise,
    indexing,
    normalisation,
    products,
    recurrent,
    reductions,
    shapes,
)

__all__ = [
    "control_flow",
    "convolution",
    "elementwise",
    "indexing",
    "normalisation",
    "products",
    "recurrent",
    "reductions",
    "shapes",
]
