"""Searchers other than CATCH."""
