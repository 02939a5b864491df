"""Dropout on a GPU."""
