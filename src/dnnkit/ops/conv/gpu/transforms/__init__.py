"""Cutting images into tiles, and the kernels of Winograd's method and of the FFT."""
