"""Gemma: LLaMA with zero-centred norms, GeGLU, and embeddings multiplied by sqrt(hidden_size)."""

from gpt3dist.checkpoint.families import GATED, llama

BASE = llama.BASE.extended(
    architecture="GemmaForCausalLM",
    naming=llama.BASE.naming.renamed({}, zero_centered=True),
    keys=llama.ATTENTION_BIAS,
    defaults={
        "vocab_size": 256000,
        "num_key_value_heads": 16,
        "head_dim": 256,
        "max_position_embeddings": 8192,
        "tie_word_embeddings": True,
    },
    read=lambda _, fields: {"embedding_multiplier": fields["hidden_size"] ** 0.5},
    refused={"use_bidirectional_attention": False},
)
FAMILY = BASE.extended(
    activations={**GATED, "gelu": "geglu_tanh"},  # the first files say "gelu" for the tanh form
    defaults={"hidden_act": "gelu_pytorch_tanh"},
    refused={"hidden_activation": "gelu_pytorch_tanh"},  # transformers 4 reads this key instead
)
