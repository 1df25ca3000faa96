"""Several processes: starting them, their group, and their output."""
