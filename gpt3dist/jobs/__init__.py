"""Batch jobs that can be killed at any moment and resumed."""

from gpt3dist.jobs.running import Summary, run_job

__all__ = ["Summary", "run_job"]
