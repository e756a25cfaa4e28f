"""Where and how tasks run: threads or a cluster, checkpoints, and attempts that resume."""
