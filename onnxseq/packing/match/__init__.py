"""Finds what can run on real steps alone. Nothing here changes a model."""
