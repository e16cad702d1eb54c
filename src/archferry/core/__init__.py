"""Spaces, tasks, searchers, studies and run folders. Nothing here imports torch or Ray."""
