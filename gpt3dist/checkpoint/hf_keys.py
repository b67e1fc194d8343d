"""What becomes of each key that transformers reads from a config.json.

A key is honoured, harmless or refused. Generation options are in `generation_settings`, and the
keys within the RoPE settings in `hf_rope`. A key that transformers does not know is a user's note.
"""

from collections.abc import Mapping
from typing import Any

from gpt3dist.errors import unsupported

HONOURED = {
    *("model_type", "vocab_size", "tie_word_embeddings", "bos_token_id", "eos_token_id"),
    *("hidden_size", "num_hidden_layers", "num_attention_heads", "max_position_embeddings"),
    *("quantization_config", "compression_config", "transformers_weights"),
    # GPT-2
    *("n_embd", "n_inner", "n_layer", "n_head", "n_positions", "layer_norm_epsilon"),
    *("activation_function", "scale_attn_weights", "scale_attn_by_inverse_layer_idx"),
    *("resid_pdrop", "attn_pdrop"),
    # LLaMA and its relatives
    *("intermediate_size", "num_key_value_heads", "head_dim", "hidden_act", "rms_norm_eps"),
    *("attention_bias", "mlp_bias", "attention_dropout"),
    *("rope_parameters", "rope_scaling", "rope_theta", "partial_rotary_factor"),
    "original_max_position_embeddings",
    *("sliding_window", "use_sliding_window", "max_window_layers", "layer_types"),
}
HARMLESS = {
    # Records. The stored type is read from the tensors, and no code that a folder names is run.
    *("transformers_version", "architectures", "_name_or_path", "dtype", "torch_dtype"),
    *("auto_map", "tokenizer_class"),
    # How transformers computes or returns the same logits.
    *("use_cache", "return_dict", "output_hidden_states", "output_attentions", "pad_token_id"),
    *("chunk_size_feed_forward", "pretraining_tp", "reorder_and_upcast_attn"),
    *("attn_implementation", "_attn_implementation"),
    # Training only.
    *("initializer_range", "embd_pdrop"),
    # Classification heads, whose tensors would be refused.
    *("id2label", "label2id", "problem_type", "summary_type", "summary_use_proj"),
    *("summary_activation", "summary_proj_to_labels", "summary_first_dropout"),
    *("summary_last_dropout", "classifier_dropout", "hidden_dropout"),
}
# Each with the only value, besides null, that describes a supported model.
REFUSED: dict[str, Any] = {
    "is_causal": True,
    "is_encoder_decoder": False,
    "add_cross_attention": False,
    "attention_chunk_size": None,
    "num_kv_shared_layers": 0,
    "per_layer_config": {},
    "pruned_heads": {},
}
_SWITCHES = (
    *("tie_word_embeddings", "scale_attn_weights", "scale_attn_by_inverse_layer_idx"),
    *("attention_bias", "mlp_bias", "use_sliding_window"),
)


def check_keys(settings: Mapping[str, Any]) -> None:
    for name, supported in REFUSED.items():
        if settings.get(name) not in (None, supported):
            raise unsupported(name, settings[name])
    for name in _SWITCHES:
        if settings.get(name) not in (None, True, False):
            raise ValueError(f"{name} must be true or false, not {settings[name]!r}")
