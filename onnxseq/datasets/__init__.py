"""Scoring data sets: from files, through `batching`, to a file, here or on Ray."""
