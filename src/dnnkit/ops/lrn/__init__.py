"""Local response normalization, and its gradient."""
