"""GPT-J: attention beside the MLP on one norm, RoPE on adjacent pairs, and a head with a bias."""

from dataclasses import replace

from gpt3dist.checkpoint.families import Fields, Settings, check_size, gpt2
from gpt3dist.model.rope import RopeConfig


def _read(settings: Settings, fields: Fields) -> Fields:
    check_size("rotary_dim", settings["rotary_dim"], fields["head_size"])
    return {"rope": RopeConfig(dims=settings["rotary_dim"], interleaved=True)}


FAMILY = replace(
    gpt2.FAMILY.without("scale_by_inverse_layer"),
    architecture="GPTJForCausalLM",
    naming=gpt2.FAMILY.naming.renamed(
        {f"attention.{part}": f"attn.{part[0]}_proj" for part in ("query", "key", "value")}
        | {"attention.dense": "attn.out_proj", "mlp.up": "mlp.fc_in", "mlp.down": "mlp.fc_out"},
        conv1d=False,
    ),
    fixed={"residual": "parallel_shared_norm", "head_bias": True}
    | {"qkv_bias": False, "dense_bias": False},
    defaults={"vocab_size": 50400, "n_positions": 2048, "rotary_dim": 64}
    | {"tie_word_embeddings": False},
    read=_read,
    write=lambda config: {"rotary_dim": config.rope.dims} if config.rope else {},
    refused={},
)
