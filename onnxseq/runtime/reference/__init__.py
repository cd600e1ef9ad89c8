"""Numpy references for the standard operators that onnx's own gets wrong."""
