"""Images to matrices of their patches, and back."""
