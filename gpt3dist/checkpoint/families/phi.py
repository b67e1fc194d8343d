"""Phi-1 and Phi-2: attention beside the MLP on one LayerNorm, partial RoPE, biases everywhere."""

from gpt3dist.checkpoint.families import BIASES, UNGATED, Key, llama

FAMILY = llama.PARTIAL_ROPE.extended(
    architecture="PhiForCausalLM",
    naming=llama.BASE.naming.renamed(
        {
            "attention.query_norm": "self_attn.q_layernorm",
            "attention.key_norm": "self_attn.k_layernorm",
            "attention.dense": "self_attn.dense",
            "mlp.up": "mlp.fc1",
            "mlp.down": "mlp.fc2",
        },
        modules={**llama.BASE.naming.modules, "final_norm": "model.final_layernorm"},
    ),
    fixed={"normalization": "layernorm", "residual": "parallel_shared_norm"}
    | dict.fromkeys((*BIASES, "head_bias"), True),
    keys={
        "norm_epsilon": Key("layer_norm_eps", 1e-5),
        "qk_norm": Key("qk_layernorm", False),
        "hidden_dropout": Key("resid_pdrop", 0.0),
    },
    activations=UNGATED,
    defaults={"hidden_act": "gelu_new"},
    harmless={"embd_pdrop"},
)
