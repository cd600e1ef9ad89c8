"""Checks and measures models: `validate`, the inputs it generates, and timing."""
