"""The model: its description, its shards and its forward pass. Nothing here imports torch."""
