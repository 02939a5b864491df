"""Dropout on a CPU."""
