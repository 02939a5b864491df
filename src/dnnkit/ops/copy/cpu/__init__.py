"""Copies on a CPU."""
