"""Taking elements along one axis, or weighted sums of them."""
