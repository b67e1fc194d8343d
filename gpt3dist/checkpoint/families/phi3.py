"""Phi-3: LLaMA with fused projections, partial RoPE, and one sliding window for all layers."""

from dataclasses import replace
from typing import Any

from gpt3dist.checkpoint.families import Fields, Settings, llama, read_windows
from gpt3dist.checkpoint.hf_rope import read_rope, write_rope
from gpt3dist.checkpoint.naming import GATE_UP, QKV
from gpt3dist.model.config import GPT3Config


def _read(settings: Settings, fields: Fields) -> Fields:
    # Its first files call longrope "yarn".
    rope = read_rope(settings, fields, partial=True, aliases={"yarn": "longrope"})
    return rope | read_windows(settings["sliding_window"], None, fields["num_layers"])


def _write(config: GPT3Config) -> dict[str, Any]:
    settings = {"sliding_window": max(config.sliding_windows, default=None), "pad_token_id": None}
    if config.rope and config.rope.kind in ("default", "ntk", "longrope"):  # it refuses the others
        return settings | write_rope(config, partial=True)
    return settings


_FUSED = dict.fromkeys(QKV, "self_attn.qkv_proj") | dict.fromkeys(GATE_UP, "mlp.gate_up_proj")
FAMILY = replace(llama.BASE, read=_read, write=_write).extended(
    architecture="Phi3ForCausalLM",
    naming=llama.BASE.naming.renamed(_FUSED),
    defaults={
        "max_position_embeddings": 4096,
        "original_max_position_embeddings": 4096,
        "rms_norm_eps": 1e-5,
        "sliding_window": None,
    },
    harmless={"resid_pdrop", "embd_pdrop", "classifier_dropout", "hidden_dropout"},
)
