"""Batch norm on GPUs."""
