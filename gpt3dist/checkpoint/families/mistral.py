"""Mistral: LLaMA with sliding-window attention and no biases."""

from gpt3dist.checkpoint.families import llama, read_windows, write_windows

FAMILY = llama.BASE.extended(
    architecture="MistralForCausalLM",
    defaults={
        "num_key_value_heads": 8,
        "max_position_embeddings": 131072,
        "sliding_window": 4096,
        "layer_types": None,
    },
    read=lambda settings, fields: read_windows(
        settings["sliding_window"], settings["layer_types"], fields["num_layers"]
    ),
    write=write_windows,
)
