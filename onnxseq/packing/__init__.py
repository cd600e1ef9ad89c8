"""Rewrites of existing models that take the work on padding out of them."""
