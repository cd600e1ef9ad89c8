"""Runs models: `Session`, and the four backends behind it."""
