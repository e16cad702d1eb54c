"""Ray: starting or joining a cluster, and running jobs on it."""
