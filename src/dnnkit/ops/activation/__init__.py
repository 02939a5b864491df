"""Activations on their own, and their gradients."""
