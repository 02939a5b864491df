"""The kernels for the gradient of the weights.

Each takes the forward problem: it reads `x` and `out`, which is dy, and writes `w` through the epilogue.
"""
