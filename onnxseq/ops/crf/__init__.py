"""The domain `onnxseq.crf`: a linear-chain conditional random field."""

from onnxseq.ops.crf.operators import (
    CRFLikelihood,
    CRFLikelihoodGrad,
    CRFMarginals,
    CRFMarginalsGrad,
    CRFViterbi,
)

__all__ = ["CRFLikelihood", "CRFLikelihoodGrad", "CRFMarginals", "CRFMarginalsGrad", "CRFViterbi"]
