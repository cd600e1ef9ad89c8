"""Rules for the standard operators, by family. Importing this package registers them."""

from onnxseq.autodiff.rules import (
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
    "convolution",
    "elementwise",
    "indexing",
    "normalisation",
    "products",
    "recurrent",
    "reductions",
    "shapes",
]
