"""Workloads, the limits of this machine, and timing one against the other."""
