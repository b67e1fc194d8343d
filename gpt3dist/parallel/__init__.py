"""Partitioning, and Megatron's tensor-parallel layers, collectives and loss in torch."""
