"""Arithmetic on two arrays, element by element."""
