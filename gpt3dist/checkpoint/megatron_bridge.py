"""`run_config.yaml`, as Megatron-Bridge and recent Megatron-LM write it."""

import re
from pathlib import Path
from typing import Any

from gpt3dist.checkpoint.files import note
from gpt3dist.checkpoint.megatron_args import args_from_core
from gpt3dist.checkpoint.megatron_settings import Args, refusal
from gpt3dist.errors import CheckpointError

RUN_CONFIG = "run_config.yaml"

# Providers and layer specs that build a plain GPTModel from their settings. The others (Gemma,
# OLMoE, GLM, a user's own) change the layers in code, which no setting shows.
_PLAIN_PROVIDER = re.compile(
    r"((Bridge)?GPT|ModelOpt)ModelConfig|GPTDistillationProvider"
    r"|(GPT|(Code)?Llama(2|3|31|32)?|Qwen(2|25|3)|Mistral(Small3)?|Nemotron[34]?)"
    r"(Model)?Provider(\d\w*)?|Llama31Nemotron(70B|Nano8B)Provider"
)
_PLAIN_SPEC = re.compile(
    r"(default|local|transformer_engine|quantization|modelopt_transformer)_layer_spec|ModuleSpec"
    r"|get_gpt_layer_(local|with_transformer_engine)_spec|get_gpt_(decoder_block|modelopt)_spec"
)


def read_run_config(path: Path) -> tuple[dict[str, Any], dict[str, Any]]:
    """The model's settings, with those nested under `transformer`, and the tokenizer's."""
    import yaml

    note(path)
    try:
        run = yaml.safe_load(path.read_bytes())
    except RecursionError:
        raise CheckpointError(f"{path} is nested too deeply to be a settings file") from None
    except (yaml.YAMLError, ValueError) as error:
        raise CheckpointError(f"{path} is not plain YAML: {' '.join(str(error).split())}") from None

    def section(parent: Any, name: str) -> dict[str, Any]:
        if not isinstance(parent, dict) or not isinstance(parent.get(name), dict | None):
            raise CheckpointError(f"{path} should hold a mapping under {name}")
        return parent.get(name) or {}

    model = section(run, "model")
    given = {name: value for name, value in model.items() if value is not None}
    return section(model, "transformer") | given, section(run, "tokenizer")


def args_from_run_config(path: Path, overrides: Args) -> dict[str, Any]:
    model, tokenizer = read_run_config(path)
    model = {name: value for name, value in {**model, **overrides}.items() if value is not None}
    if "_target_" in model:
        check_provider(_last_name(model))
    if (spec := model.get("transformer_layer_spec")) and not _PLAIN_SPEC.fullmatch(
        _last_name(spec)
    ):
        raise refusal("transformer_layer_spec", _last_name(spec))
    if "activation_func" not in model:
        raise CheckpointError(f"{path} does not give the model's activation_func")
    # Every release of Bridge counts NullTokenizer's end id within `vocab_size`.
    tokenizer = {"null_tokenizer_eod_id": None, **tokenizer}
    tokenizer["tokenizer_vocab_size"] = tokenizer.get("vocab_size")
    tokenizer.pop("tensor_model_parallel_size", None)
    return args_from_core(tokenizer | model, _last_name(model["activation_func"]))


def check_provider(class_name: str) -> None:
    if not _PLAIN_PROVIDER.fullmatch(class_name):
        raise CheckpointError(
            f"the model was built by {class_name}, which may change the layers in code and is "
            "not supported"
        )


def _last_name(value: Any) -> str:
    """Functions and classes are saved as a dotted name, alone or under `_target_`."""
    name = value.get("_target_") if isinstance(value, dict) else value
    return name.rpartition(".")[2] if isinstance(name, str) else type(name).__name__
