"""The matrix product on GPUs."""
