"""Ranks that a Generator starts itself, on its own host."""
