"""Convolution and matrix products on 8-bit integers."""
