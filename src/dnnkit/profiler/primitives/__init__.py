"""The Workloads: one for each primitive that has no recipe, and one for all that have."""
