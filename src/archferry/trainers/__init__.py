"""Resumable training."""
