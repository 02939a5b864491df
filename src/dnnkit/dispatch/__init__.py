"""From the arguments of a call to a running kernel. Knows no primitive by name."""
