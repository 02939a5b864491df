"""The gradient of the weights. Its kernels see the forward problem, with dy as `out` and their sums as `w`."""
