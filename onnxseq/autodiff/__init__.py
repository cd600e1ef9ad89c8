"""Reverse-mode differentiation, from graph to graph."""
