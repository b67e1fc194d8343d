"""Deciding what runs and what it means: scheduling, KV pages, sampling, beams and stopping."""
