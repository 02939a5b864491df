"""Dropout, and its gradient."""
