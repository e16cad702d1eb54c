"""Tasks: what scores an architecture."""
