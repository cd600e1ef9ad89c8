"""`TextModel`. Opening a cached one imports neither onnx nor a hub client, which are slow to."""
