"""GPTBigCode (StarCoder, SantaCoder): GPT-2 with [out, in] matrices and multi-query attention."""

from gpt3dist.checkpoint.families import gpt2

FAMILY = gpt2.FAMILY.without("scale_by_inverse_layer").extended(
    architecture="GPTBigCodeForCausalLM",
    naming=gpt2.FAMILY.naming.renamed({}, conv1d=False, qkv_order="grouped"),
    defaults={"activation_function": "gelu_pytorch_tanh", "multi_query": True},
    read=lambda settings, _: {"num_kv_heads": 1} if settings["multi_query"] else {},
    write=lambda config: {"multi_query": config.num_kv_heads == 1},
    harmless={
        *("attention_softmax_in_fp32", "scale_attention_softmax_in_fp32"),
        "num_key_value_heads",  # transformers derives it from multi_query
    },
)
