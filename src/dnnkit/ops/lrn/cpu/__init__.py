"""LRN on a CPU."""
