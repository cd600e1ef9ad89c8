"""`onnxseq serve`: a text model behind HTTP."""
