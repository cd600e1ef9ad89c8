"""Emitting nodes and run-time checks, and how an operator is defined."""
