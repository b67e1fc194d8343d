"""The one model definition. GPT-3 and LLaMA are configurations of it."""
