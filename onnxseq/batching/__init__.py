"""Rows of arrays in, rows of arrays out: each row gets what it would get alone, but in batches.

`inputs.bind_inputs` says what a row looks like, and `batcher.Batcher` checks rows and runs them.
"""
