"""Ranks that a launcher has started, on any number of hosts."""
