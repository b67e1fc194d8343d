"""OLMo 3: OLMo 2 with a window in three layers of four. Only the others have scaled RoPE."""

from gpt3dist.checkpoint.families import (
    Fields,
    Settings,
    olmo2,
    read_periodic_windows,
    write_layer_types,
)
from gpt3dist.checkpoint.hf_rope import full_attention_rope, read_window_rope, write_window_rope


def _read(settings: Settings, fields: Fields) -> Fields:
    windows = read_periodic_windows(settings, fields, 4)
    return windows | read_window_rope(settings, fields | windows, settings["rope_theta"])


FAMILY = olmo2.FAMILY.extended(
    architecture="Olmo3ForCausalLM",
    defaults={"rope_theta": 500000.0, "sliding_window": 4096, "layer_types": None},
    prepare=full_attention_rope,
    read=_read,
    write=lambda config: write_layer_types(config) | write_window_rope(config),
)
