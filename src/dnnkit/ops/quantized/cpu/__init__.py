"""Integer convolution on the CPU."""
