"""Softmax on a GPU."""
