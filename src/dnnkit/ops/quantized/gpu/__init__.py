"""Integer convolution on a GPU."""
