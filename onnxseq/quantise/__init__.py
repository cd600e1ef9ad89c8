"""Passes that replace float32 operators by their int8 forms."""
