"""PyTorch modules to ONNX. Nearly every module here imports torch."""
