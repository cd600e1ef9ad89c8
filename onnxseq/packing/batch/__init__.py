"""Frees a batch that is fixed at 1: the new model gives for each row what the old one gave."""
