"""Verifies and times the primitives."""
