"""Timed search, and the store that keeps its winners."""
