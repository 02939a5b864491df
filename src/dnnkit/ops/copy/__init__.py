"""Copying between any two layouts and types."""
