"""Tensor-parallel generation from GPT-3 and LLaMA checkpoints."""
