"""The matrix product on the CPU."""
