"""Scoring data sets: Arrow, files and Ray."""
