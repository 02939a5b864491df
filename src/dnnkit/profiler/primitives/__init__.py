"""One Workload for each primitive."""
