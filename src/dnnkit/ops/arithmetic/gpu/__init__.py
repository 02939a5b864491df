"""Arithmetic on a GPU."""
