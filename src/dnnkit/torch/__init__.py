"""dnnkit in PyTorch models."""
