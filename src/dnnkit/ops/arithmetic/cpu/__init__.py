"""Arithmetic on a CPU."""
