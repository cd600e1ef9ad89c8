"""The four ways to run a model."""
