"""Settings that Megatron-LM saves in `args` although training did not apply them.

Its script accepted some RoPE flags for years before it passed them on to the model. A checkpoint
records no release number, so the release is told from flags that only later ones have.
"""

import json
from pathlib import Path
from typing import Any

from gpt3dist.checkpoint.megatron_bridge import RUN_CONFIG, read_run_config
from gpt3dist.checkpoint.megatron_settings import Args
from gpt3dist.errors import CheckpointError

OVERRIDES = "args_override.json"

_INTERPOLATION, _FACTOR = "rotary_seq_len_interpolation_factor", "rope_scaling_factor"
_FLAGS_SINCE_0_19 = ("flash_attention_version", "inference_shards", "mtp_detach_heads")
_FLAGS_SINCE_0_20 = ("attn_logit_softcapping", "train_full_dataset", "use_varlen_dataset")
# What the model from before megatron-core computes, whatever these flags say.
_FIXED_IN_LEGACY_MODELS = {
    "rotary_base": 10000,
    "use_rope_scaling": False,
    "window_size": None,
    "softmax_scale": None,
}


def since_0_19(args: Args, step: Path) -> bool | None:
    """Whether Megatron-LM 0.19 or later wrote the iteration folder `step`; None if unknown."""
    if any(flag in args for flag in _FLAGS_SINCE_0_19 + _FLAGS_SINCE_0_20):
        return True
    if _has_every_flag(args):
        return False
    if (step / "metadata.json").exists():  # torch_dist, which dropped common.pt in 0.19
        return not (step / "common.pt").exists()
    return None


def unapplied_settings(args: Args, step: Path, legacy: bool, overrides: Args) -> dict[str, Any]:
    """The values that training used, for the flags where they are not those in `args`."""
    if "consumed_train_samples" not in args:  # no training script wrote these, so they hold
        return {}
    rope = args.get("position_embedding_type") == "rope"
    rope = rope or bool(args.get("use_rotary_position_embeddings"))
    # Each doubtful flag: its value if it is ignored, and whether it was applied (None: unknown).
    doubtful: dict[str, tuple[Any, bool | None]] = {}
    if legacy and "use_legacy_models" in args:  # forks from before that flag apply their own
        doubtful = {name: (value, False) for name, value in _FIXED_IN_LEGACY_MODELS.items()}
        if not rope:
            del doubtful["rotary_base"], doubtful["use_rope_scaling"]
    elif rope and not legacy:
        recent = since_0_19(args, step)
        doubtful[_INTERPOLATION] = (1, recent)
        if args.get("use_rope_scaling"):
            applied = any(flag in args for flag in _FLAGS_SINCE_0_20)
            known = applied or recent is False or _has_every_flag(args)
            doubtful[_FACTOR] = (8.0, applied if known else None)

    used = {}
    for name, (ignored, was_applied) in doubtful.items():
        if args.get(name) in (None, ignored) or name in overrides:
            continue
        built = _model_as_built(step)
        if not legacy and (key := name.removeprefix("rotary_")) in built:
            used[name] = built[key]
        elif was_applied is False and args["consumed_train_samples"]:
            used[name] = ignored
        elif not was_applied:  # with no samples, a converter may have brought weights that need it
            choices = [json.dumps({name: value}) for value in (args[name], ignored)]
            raise CheckpointError(
                f"{step} sets {name}={args[name]}, which some releases of Megatron-LM apply and "
                f"others ignore, and its files do not tell which. Write {choices[0]} to "
                f"{step / OVERRIDES} if the model was trained with it, or {choices[1]} if not"
            )
    return used


def _has_every_flag(args: Args) -> bool:
    """Whether Megatron's parser made `args`, so that the absence of a flag dates them."""
    return "lr_decay_style" in args


def _model_as_built(step: Path) -> Args:
    """From 0.20 on, the settings that reached the model are saved beside `args`."""
    if not (step / RUN_CONFIG).is_file():
        return {}
    model, _ = read_run_config(step / RUN_CONFIG)
    return {"seq_len_interpolation_factor": None} | model if model else {}
