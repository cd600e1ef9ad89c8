"""The domain `onnxseq.ctc`: connectionist temporal classification."""

from onnxseq.ops.ctc.operators import CTCAlign, CTCBeamSearch, CTCGreedy, CTCLoss, CTCLossGrad

__all__ = ["CTCAlign", "CTCBeamSearch", "CTCGreedy", "CTCLoss", "CTCLossGrad"]
