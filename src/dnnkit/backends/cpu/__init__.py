"""Kernels generated through LLVM, and the threads that run them."""
