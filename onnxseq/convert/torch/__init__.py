"""PyTorch modules to ONNX. Importing any module here imports torch."""
