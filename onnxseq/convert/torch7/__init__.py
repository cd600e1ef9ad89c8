"""Torch7: the `.t7` format, and the classes that only it has."""
