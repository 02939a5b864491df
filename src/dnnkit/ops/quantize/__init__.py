"""From real numbers to integer codes, and back."""
