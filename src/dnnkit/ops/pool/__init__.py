"""Max and average pooling, with fixed or adaptive windows, and their gradients."""
