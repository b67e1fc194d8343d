"""megatron-core's mixtures of experts: their settings, and the tensors of its expert classes."""
# ruff: noqa: SIM905

import math
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from gpt3dist.checkpoint import lazy
from gpt3dist.checkpoint.lazy import Stored
from gpt3dist.checkpoint.megatron_settings import Args, refusal
from gpt3dist.errors import CheckpointError
from gpt3dist.model.config import GPT3Config
from gpt3dist.model.experts_config import ExpertsConfig

EXPERTS = ".mlp.experts."  # in the name of every routed expert's tensor
_SEQUENTIAL = re.compile(r"(?:local_)?experts\.(?P<number>\d+)\.(?P<tensor>.+)")
_TE_GROUPED = re.compile(r"(?P<tensor>linear_fc[12]\.(?:weight|bias))(?P<number>\d+)")

# In a model with experts, any other `moe_` setting is refused unless it is off. That covers those
# that drop tokens, force the routing, reorder stored rows or add layers, and any newer one.
_SWITCHES = ("router_pre_softmax", "router_enable_expert_bias", "shared_expert_gate")
_HONOURED = (
    *_SWITCHES,
    *("ffn_hidden_size", "layer_freq", "shared_expert_intermediate_size", "router_topk"),
    *("router_topk_scaling_factor", "router_score_function", "router_load_balancing_type"),
    *("router_num_groups", "router_group_topk"),
)
_HARMLESS_PREFIXES = tuple(
    # Losses, noise and logging in training.
    """
    aux_loss_ z_loss_ input_jitter_ router_aux_loss_ router_bias_update_ router_qb_
    router_quantile_balancing_ router_skip_muon per_layer_logging routing_trace_ upcycling_
    use_upcycling enable_routing_replay token_drop_policy
    """
    # Kernels, communication and memory. The expert class shows in the tensors' names.
    """
    grouped_gemm use_legacy_grouped_gemm use_grouped_tensor router_dtype router_fusion
    router_padding_ permute_fusion token_dispatcher_ flex_dispatcher_ enable_deepep deepep_
    hybridep_ ncclep_ dispatch_fwd_dtype combine_bwd_dtype ep_invariant_combine layer_recompute
    paged_stash pad_experts_for_ shared_expert_overlap training_matches_inference
    """.split()
)
_BALANCING = {"aux_loss", "seq_aux_loss", "global_aux_loss", "none"}  # these leave routing alone


def expert_count(args: Args) -> Any:
    count = args.get("num_experts") or args.get("num_moe_experts")
    return 0 if count == [1] else count or 0  # [1] is Megatron-DeepSpeed's way to say none


def experts_from_args(args: Args, ffn_hidden_size: int, legacy: bool) -> ExpertsConfig | None:
    """`args` has no None values."""
    if not (count := expert_count(args)):
        return None
    if legacy or type(count) is not int or "moe_router_topk" not in args:
        raise refusal("num_experts", count, "is supported only with megatron-core's top-k router")
    moe = {name[4:]: value for name, value in args.items() if name.startswith("moe_")}
    for name, value in moe.items():
        if value and name not in _HONOURED and not name.startswith(_HARMLESS_PREFIXES):
            raise refusal(f"moe_{name}", value)
        if name in _SWITCHES and not isinstance(value, int):
            raise refusal(f"moe_{name}", value, "should be true or false")
    balancing = moe.get("router_load_balancing_type", "none")
    if set(balancing if isinstance(balancing, list) else [balancing]) - _BALANCING:
        raise refusal("moe_router_load_balancing_type", balancing)
    top_k, scoring = moe["router_topk"], moe.get("router_score_function", "softmax")
    if scoring not in ("softmax", "sigmoid"):
        raise refusal("moe_router_score_function", scoring)
    sigmoid, groups = scoring == "sigmoid", {}
    if (chosen := moe.get("router_group_topk")) and chosen != moe["router_num_groups"]:
        if not sigmoid and not moe.get("router_pre_softmax"):  # groups would be scored by logits
            raise refusal("moe_router_group_topk", chosen, "needs sigmoid or pre-softmax scores")
        groups = {"groups": moe["router_num_groups"], "top_groups": chosen}
        groups["group_score_experts"] = top_k // chosen
    shared = moe.get("shared_expert_intermediate_size", 0)
    return ExpertsConfig(
        count=count,
        top_k=top_k,
        ffn_hidden_size=moe.get("ffn_hidden_size", ffn_hidden_size),
        scoring=scoring,
        renormalize=top_k > 1 if sigmoid else not moe.get("router_pre_softmax"),
        scale=moe.get("router_topk_scaling_factor") or 1.0,
        router_bias=bool(args.get("add_bias_linear", True)),
        choice_bias=sigmoid and bool(moe.get("router_enable_expert_bias")),
        shared_ffn_hidden_size=shared,
        shared_gate=bool(shared and moe.get("shared_expert_gate")),
        dense_layers=_dense_layers(moe.get("layer_freq", 1), args["num_layers"]),
        **groups,
    )


def _dense_layers(frequency: Any, layers: int) -> tuple[int, ...]:
    if type(frequency) is int and frequency > 0:
        return tuple(n for n in range(layers) if n % frequency)
    if not isinstance(frequency, list) or len(frequency) != layers:
        raise refusal("moe_layer_freq", frequency, "should be a period, or 0 or 1 for each layer")
    return tuple(n for n in range(layers) if not frequency[n])


def args_from_experts(config: GPT3Config) -> dict[str, Any]:
    if not (experts := config.experts):
        return {}
    sparse = [int(n not in experts.dense_layers) for n in range(config.num_layers)]
    return {
        "num_experts": experts.count,
        "moe_router_topk": experts.top_k,
        "moe_ffn_hidden_size": experts.ffn_hidden_size,
        "moe_layer_freq": sparse if experts.dense_layers else 1,
        "moe_router_score_function": experts.scoring,
        "moe_router_pre_softmax": not experts.renormalize,
        "moe_router_topk_scaling_factor": None if experts.scale == 1 else experts.scale,
        "moe_router_num_groups": experts.groups if experts.group_limited else None,
        "moe_router_group_topk": experts.top_groups if experts.group_limited else None,
        "moe_router_enable_expert_bias": experts.choice_bias,
        "moe_router_dtype": "fp32",
        "moe_shared_expert_intermediate_size": experts.shared_ffn_hidden_size or None,
        "moe_shared_expert_gate": experts.shared_gate,
        "moe_grouped_gemm": False,
    }


def routed_experts(
    state: Mapping[str, Stored], args: Args, rank: int = 0, degree: int = 1
) -> dict[str, Stored]:
    """The experts' tensors of expert-parallel rank `rank` of `degree`, whichever class saved them,
    under SequentialMLP's names and with each expert's number in the whole model."""
    count, renamed = expert_count(args) // degree, {}
    for name, tensor in state.items():
        layer, found, inner = name.partition(EXPERTS)
        if not found or "_extra_state" in name:
            continue
        if match := _SEQUENTIAL.fullmatch(inner) or _TE_GROUPED.fullmatch(inner):
            parts = {(int(match["number"]), match["tensor"]): tensor}
        elif inner in ("weight1", "weight2"):
            matrices = _grouped_matrices(name, tensor, count, args["hidden_size"])
            parts = {(n, f"linear_fc{inner[-1]}.weight"): m for n, m in enumerate(matrices)}
        else:
            renamed[name] = tensor  # to be reported as a stray tensor
            continue
        for (number, end), part in parts.items():
            renamed[f"{layer}{EXPERTS}local_experts.{rank * count + number}.{end}"] = part
    return renamed


def _grouped_matrices(name: str, tensor: Stored, count: int, hidden: int) -> list[Stored]:
    """GroupedMLP's experts, as [out, in]. They lie one after another in memory as [in, out],
    whatever shape the parameter has."""
    width, extra = divmod(math.prod(tensor.shape), count * hidden)
    if extra or len(tensor.shape) != 2:
        raise CheckpointError(f"{name}, of shape {list(tensor.shape)}, is not {count} experts")
    shape, size = (hidden, width) if name.endswith("1") else (width, hidden), hidden * width

    def matrix(number: int) -> Stored:
        first, skipped = divmod(number * size, tensor.shape[1])
        rows = slice(first, math.ceil((number + 1) * size / tensor.shape[1]))

        def read(index: lazy.Index) -> np.ndarray:
            return tensor[rows,].reshape(-1)[skipped : skipped + size].reshape(shape)[index]

        return lazy.transposed(lazy.Lazy(shape, tensor.dtype, read))

    return [matrix(number) for number in range(count)]
