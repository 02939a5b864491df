"""im2col and col2im on GPUs."""
