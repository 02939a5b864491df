"""From a graph and the shapes of its inputs to calls of kernels on one block of memory."""
