"""The race between gpt3dist and its peers, which tools/benchmark.py runs."""
