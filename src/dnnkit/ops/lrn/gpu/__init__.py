"""LRN on a GPU."""
