"""The domain `onnxseq.dense`: products with weights, fused with what follows them."""

from onnxseq.ops.dense.block import Block, Parts, Product
from onnxseq.ops.dense.gradients import Activation, ActivationGrad, DenseGrad, GatherGrad, NormGrad
from onnxseq.ops.dense.int8 import DenseInt8, FeedForwardInt8, ProjectionsInt8
from onnxseq.ops.dense.operators import Dense, FeedForward, Norm, Projections

__all__ = [
    "Activation",
    "ActivationGrad",
    "Block",
    "Dense",
    "DenseGrad",
    "DenseInt8",
    "FeedForward",
    "FeedForwardInt8",
    "GatherGrad",
    "Norm",
    "NormGrad",
    "Parts",
    "Product",
    "Projections",
    "ProjectionsInt8",
]
