"""Ministral: Mistral with the window in only the layers that `layer_types` names."""

from gpt3dist.checkpoint.families import mistral

FAMILY = mistral.FAMILY.extended(
    architecture="MinistralForCausalLM",
)
