"""A PEFT adapter_config.json. Each field of peft's LoraConfig is in one of the sets here."""

import math
import re
from pathlib import Path
from typing import Any

from gpt3dist.checkpoint.files import read_json
from gpt3dist.errors import CheckpointError, unsupported

ADAPTER_CONFIG = "adapter_config.json"

HONOURED = {
    *("peft_type", "task_type", "r", "lora_alpha", "rank_pattern", "alpha_pattern"),
    *("use_rslora", "use_dora", "modules_to_save", "init_lora_weights"),
    *("trainable_token_indices", "ensure_weight_tying"),
}
HARMLESS = {
    # Which modules were adapted, and how: the names and shapes of the saved tensors say it too.
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"),
    *("bias", "lora_bias", "fan_in_fan_out"),
    # Training only. An initialization's own settings count through init_lora_weights.
    *("lora_dropout", "velora_config", "megatron_config", "megatron_core", "qalora_group_size"),
    *("eva_config", "loftq_config", "corda_config", "astra_config", "lora_ga_config"),
    *("base_model_name_or_path", "revision", "auto_mapping", "peft_version"),
    *("inference_mode", "runtime_config"),
}
# When set, the adapter is more than an update that is added to each weight.
REFUSED = {
    *("layer_replication", "target_parameters", "alora_invocation_tokens", "use_qalora"),
    *("use_bdlora", "arrow_config", "kasa_config", "monteclora_config"),
}
# The others (PiSSA, OLoRA, CorDA, LoftQ, ...) rewrite the base weights, and do not record how.
_KEEPS_BASE = ("true", "false", "none", "gaussian", "eva", "orthogonal", "mica", "nora")


def read_adapter_config(folder: Path) -> dict[str, Any]:
    if not (folder / ADAPTER_CONFIG).is_file():
        raise CheckpointError(f"{folder} is not a PEFT adapter: it has no {ADAPTER_CONFIG}")
    settings = read_json(folder / ADAPTER_CONFIG)
    check_adapter_config(settings)
    return settings


def check_adapter_config(settings: dict[str, Any]) -> None:
    if settings.get("peft_type", "LORA") != "LORA":
        raise unsupported("peft_type", settings["peft_type"])
    if settings.get("task_type") not in (None, "CAUSAL_LM", "FEATURE_EXTRACTION"):
        raise unsupported("task_type", settings["task_type"])
    for name in sorted(filter(settings.get, REFUSED)):
        raise unsupported(name, settings[name])
    if str(settings.get("init_lora_weights")).lower() not in _KEEPS_BASE:
        raise unsupported("init_lora_weights", settings["init_lora_weights"])


def rank_and_scale(module: str, settings: dict[str, Any]) -> tuple[int, float]:
    def setting(name: str, patterns: str) -> Any:
        value = settings.get(name, 8)  # peft's default for both
        for pattern, special in (settings.get(patterns) or {}).items():
            try:
                matches = re.fullmatch(rf"(.*\.)?({pattern})", module)
            except re.error as error:
                raise ValueError(f"{patterns} has the invalid key {pattern!r}: {error}") from error
            if matches:
                name, value = patterns, special
                break
        if type(value) not in (int, float) or not math.isfinite(value):
            raise ValueError(f"{name} must give a finite number, not {value!r}")
        return value

    rank, alpha = setting("r", "rank_pattern"), setting("lora_alpha", "alpha_pattern")
    if rank < 1:
        raise ValueError(f"r must be positive, not {rank!r}")
    return rank, alpha / (math.sqrt(rank) if settings.get("use_rslora") else rank)


def is_copied(module: str, settings: dict[str, Any]) -> bool:
    """Whether peft trained a copy of the module."""
    return any(module.endswith(name) for name in settings.get("modules_to_save") or ())


def trained_tokens(module: str, settings: dict[str, Any]) -> list[int]:
    """The rows of an embedding or a head that the adapter replaces."""
    ids = settings.get("trainable_token_indices") or []
    if isinstance(ids, dict):
        ids = next((rows for name, rows in ids.items() if module.endswith(name)), [])
    if not ids or any(type(token) is not int or token < 0 for token in ids):
        raise ValueError(f"trainable_token_indices must list the ids that were trained in {module}")
    return ids
