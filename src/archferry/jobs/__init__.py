"""Validated settings in, a finished run out. Shared by the CLI, Python and Tune."""
