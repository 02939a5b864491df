"""Convolution on the GPU."""
