"""The gradient of the data: forward kernels on each phase of the stride, and what they leave to do."""
