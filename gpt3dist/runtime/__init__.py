"""Ranks as processes: starting them, loading their shards, running plans and stopping."""
