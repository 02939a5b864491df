"""Batch norm on CPUs."""
