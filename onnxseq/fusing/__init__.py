"""Puts products with weights, and what follows them, on the operators of `onnxseq.dense`."""
