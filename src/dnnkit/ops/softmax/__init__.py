"""Softmax and log-softmax over any axes, and their gradients."""
