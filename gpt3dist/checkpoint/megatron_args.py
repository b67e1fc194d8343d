"""Megatron's training `args`, to and from a GPT3Config."""

from typing import Any, Literal

from gpt3dist.checkpoint.hf_rope import llama3_scaling, rope_from_hf
from gpt3dist.checkpoint.megatron_experts import args_from_experts, experts_from_args
from gpt3dist.checkpoint.megatron_settings import Args, check_supported, refusal
from gpt3dist.errors import CheckpointError
from gpt3dist.model.config import GPT3Config
from gpt3dist.model.rope import RopeConfig
from gpt3dist.ops.interface import Activation

_MOST = {"num_layers": 4096, "num_attention_heads": 65536}  # lists of these lengths are built
# The names of `activation_func`, without and with a gate.
_GELUS = ("gelu", "fast_gelu", "gelu_pytorch_tanh")
_CORE_ACTIVATIONS = {
    False: (*_GELUS, "squared_relu", "relu2", "relu"),
    True: (*_GELUS, "silu", "quick_gelu"),
}
_CLAMPED = {"activation_func_clamp_value": 7.0, "glu_linear_offset": 1.0}  # as in gpt-oss
# LLaMA 3.1's scaling: Megatron-Bridge's names for what transformers calls the keys.
_LLAMA3_SCALING = {
    "low_freq_factor": "low_freq_factor",
    "high_freq_factor": "high_freq_factor",
    "original_max_position_embeddings": "old_context_len",
}
SINK_TYPES = ("learnable", "off-by-one")  # the second is a sink fixed at zero
_SAME_MEANING = {
    "hidden_size": "hidden_size",
    "num_layers": "num_layers",
    "num_attention_heads": "num_attention_heads",
    "max_positions": "max_position_embeddings",
}
_OPTIONAL = {
    "qk_norm": "qk_layernorm",
    "attention_output_gate": "attention_output_gate",
    "attention_scale": "softmax_scale",
    "query_key_layer_scaling": "apply_query_key_layer_scaling",
    "fp32_residual": "fp32_residual_connection",
    "hidden_dropout": "hidden_dropout",
    "attention_dropout": "attention_dropout",
}


def config_from_args(args: Args, vocab_size: int, *, legacy: bool = False) -> GPT3Config:
    """`legacy` is for the model code from before megatron-core."""
    args = {name: value for name, value in args.items() if value is not None}
    check_supported(args)
    args.setdefault("num_layers", args.get("encoder_num_layers"))
    for name in _SAME_MEANING.values():
        if type(args[name]) is not int or args[name] < 1:
            raise refusal(name, args[name], "should be a positive integer")
        if args[name] > _MOST.get(name, args[name]):
            raise refusal(name, args[name], f"is more than {_MOST[name]:,}")
    hidden, heads = args["hidden_size"], args["num_attention_heads"]
    head_size, biases = args.get("kv_channels", hidden // heads), args.get("add_bias_linear", True)
    groups = args.get("num_query_groups") if args.get("group_query_attention") else None
    normalization = args.get("normalization", "layernorm").lower()
    if normalization not in ("layernorm", "rmsnorm"):
        raise refusal("normalization", args["normalization"])
    if (softmax := args.get("softmax_type", "vanilla")) not in ("vanilla", *SINK_TYPES):
        raise refusal("softmax_type", softmax)
    ffn, rope = args.get("ffn_hidden_size", 4 * hidden), _rope(args, head_size)
    return GPT3Config(
        **{ours: args[theirs] for ours, theirs in _SAME_MEANING.items()},
        **{ours: args[theirs] for ours, theirs in _OPTIONAL.items() if theirs in args},
        vocab_size=vocab_size,
        ffn_hidden_size=ffn,
        num_kv_heads=groups or args.get("num_key_value_heads", heads),
        head_size=head_size,
        rope=rope,
        normalization=normalization,
        norm_epsilon=args.get("norm_epsilon", args.get("layernorm_epsilon", 1e-5)),
        activation=_activation(args, legacy),
        qkv_bias=biases or args.get("add_qkv_bias", False),
        dense_bias=biases,
        mlp_bias=biases,
        tied_head=not args.get("untie_embeddings_and_output_weights"),
        # megatron-core accepts this flag and never acts on it.
        post_layernorm_residual=legacy
        and args.get("apply_residual_connection_post_layernorm", False),
        sliding_windows=_windows(args),
        attention_sinks=softmax in SINK_TYPES,
        layers_without_rope=_layers_without_rope(args) if rope and not legacy else (),
        experts=experts_from_args(args, ffn, legacy),
    )


def stored_dtype(args: Args) -> Literal["float32", "bfloat16", "float16"]:
    return "bfloat16" if args.get("bf16") else "float16" if args.get("fp16") else "float32"


def zero_centered(args: Args) -> bool:
    """Whether norms store their gain less one."""
    return bool(args.get("layernorm_zero_centered_gamma") or args.get("apply_layernorm_1p"))


def _activation(args: Args, legacy: bool) -> Activation:
    for name, needed in _CLAMPED.items():
        if (args.get(name) or 0) != (needed if args.get("quick_geglu") else 0):
            reason = "is supported only as quick_geglu with a clamp of 7 and an offset of 1"
            raise refusal(name, args.get(name), reason)
    if args.get("quick_geglu"):
        return "clamped_swiglu"
    if args.get("swiglu"):
        return "swiglu"
    if args.get("core_activation") == "relu":
        return "relu"
    if args.get("squared_relu"):
        return "squared_relu"
    if legacy and (args.get("openai_gelu") or args.get("onnx_safe")):
        return "gelu_tanh" if args.get("openai_gelu") else "gelu"
    # Megatron's fused kernel and Transformer Engine's GELU both use the tanh form.
    tanh = ("fast_gelu", "use_te_activation_func", "use_transformer_engine_op_fuser")
    if args.get("core_activation") == "geglu":  # its fused kernel needs no bias
        return "geglu_tanh" if any(map(args.get, (*tanh, "bias_gelu_fusion"))) else "geglu"
    fused = args.get("bias_gelu_fusion", True) and args.get("add_bias_linear", True)
    return "gelu_tanh" if fused or any(map(args.get, tanh)) else "gelu"


def _rope(args: Args, head_size: int) -> RopeConfig | None:
    kind = args.get("position_embedding_type", "learned_absolute")
    if kind != "rope" and not args.get("use_rotary_position_embeddings"):
        if kind != "learned_absolute":
            raise refusal("position_embedding_type", kind)
        return None
    scaling = None
    if args.get("use_rope_scaling"):
        scaling = llama3_scaling(args.get("rope_scaling_factor", 8.0))
        scaling |= {key: args[name] for key, name in _LLAMA3_SCALING.items() if name in args}
    if (factor := args.get("rotary_seq_len_interpolation_factor", 1)) != 1:
        if scaling:
            raise refusal("use_rope_scaling and rotary_seq_len_interpolation_factor", factor)
        scaling = {"rope_type": "linear", "factor": factor}
    settings = {
        "rope_theta": float(args.get("rope_theta", args.get("rotary_base", 10000))),
        "partial_rotary_factor": args.get("rotary_percent", 1.0),
        "rope_scaling": scaling,
    }
    fields = vars(rope_from_hf(settings, head_size))
    return RopeConfig(**fields | {"interleaved": args.get("rotary_interleaved", False)})


def _layers_without_rope(args: Args) -> tuple[int, ...]:
    layers, skip = range(args["num_layers"]), args.get("no_rope_freq")
    if not skip:
        return ()
    if type(skip) is int:
        return tuple(n for n in layers if (n + 1) % skip == 0)
    if not isinstance(skip, list) or len(skip) != len(layers):
        raise refusal("no_rope_freq", skip, "should be a period, or 0 or 1 for each layer")
    return tuple(n for n in layers if skip[n])


def _windows(args: Args) -> tuple[int, ...]:
    if not (size := args.get("window_size")):
        return ()
    before, after = size
    if before == -1:  # no limit
        return ()
    if before < 0 or after:
        raise refusal("window_size", size)
    layers, skip = range(1, args["num_layers"] + 1), args.get("window_attn_skip_freq")
    sliding = skip if isinstance(skip, list) else [not skip or n % skip for n in layers]
    return tuple(before + 1 if flag else 0 for flag in sliding)


def args_from_config(config: GPT3Config) -> dict[str, Any]:
    """The model's `args`. Fields that Megatron has renamed appear in both spellings."""
    args = {theirs: getattr(config, ours) for ours, theirs in (_SAME_MEANING | _OPTIONAL).items()}
    args |= {
        "encoder_num_layers": config.num_layers,
        "seq_length": config.max_positions,
        "ffn_hidden_size": config.ffn_hidden_size,
        "kv_channels": config.head_size,
        "group_query_attention": config.num_kv_heads != config.num_attention_heads,
        "num_query_groups": config.num_kv_heads,
        "normalization": "RMSNorm" if config.normalization == "rmsnorm" else "LayerNorm",
        "layernorm_epsilon": config.norm_epsilon,
        "norm_epsilon": config.norm_epsilon,
        "layernorm_zero_centered_gamma": False,
        "apply_layernorm_1p": False,
        "apply_residual_connection_post_layernorm": False,
        "swiglu": config.activation == "swiglu",
        "squared_relu": config.activation == "squared_relu",
        "bias_gelu_fusion": config.activation == "gelu_tanh",
        "add_bias_linear": config.dense_bias or config.mlp_bias or config.activation == "gelu_tanh",
        "add_qkv_bias": config.qkv_bias,
        "untie_embeddings_and_output_weights": not config.tied_head,
        "position_embedding_type": "learned_absolute" if config.learned_positions else "rope",
        "add_position_embedding": True,
        "use_rotary_position_embeddings": config.rope is not None,
        "fp16": config.dtype == "float16",
        "bf16": config.dtype == "bfloat16",
    }
    if rope := config.rope:
        share = rope.dims / config.head_size
        args |= {
            "rotary_base": int(rope.theta) if rope.theta == int(rope.theta) else rope.theta,
            "rotary_percent": share,
            "rotary_interleaved": rope.interleaved,
            "rotary_seq_len_interpolation_factor": rope.factor if rope.kind == "linear" else None,
            "use_rope_scaling": rope.kind == "llama3",
            "rope_scaling_factor": rope.factor if rope.kind == "llama3" else 8.0,
        }
    if windows := config.sliding_windows:
        args["window_size"] = (max(windows) - 1, 0)
        args["window_attn_skip_freq"] = None if all(windows) else [int(n > 0) for n in windows]
    if plain := config.layers_without_rope:
        args["no_rope_freq"] = [int(n in plain) for n in range(config.num_layers)]
    if config.attention_sinks:
        args["softmax_type"] = "learnable"
    if config.activation == "clamped_swiglu":
        args |= {"quick_geglu": True, **_CLAMPED}
    return args | args_from_experts(config)


def args_from_core(fields: Args, activation: str) -> dict[str, Any]:
    """`args` from the fields of a TransformerConfig and of its GPTModel, in one mapping.

    `activation` is the name of `activation_func`.
    """
    check_supported(fields)
    gated = bool(fields.get("gated_linear_unit"))
    if activation not in _CORE_ACTIVATIONS[gated]:
        raise CheckpointError(
            f"activation_func {activation} with gated_linear_unit={gated} is not supported"
        )
    length = fields.get("max_position_embeddings") or fields.get("max_sequence_length")
    factor = fields.get("scale_factor")  # Megatron-Bridge's LLaMA 3.1
    interpolation = fields.get("seq_len_interpolation_factor")
    return {
        "rotary_seq_len_interpolation_factor": interpolation,
        **fields,
        "max_position_embeddings": length or fields["seq_length"],
        "group_query_attention": True,
        "swiglu": activation == "silu",
        "quick_geglu": activation == "quick_gelu",
        # For those that the training scripts have no flag for.
        "core_activation": "geglu" if gated and activation in _GELUS else activation,
        "squared_relu": activation in ("squared_relu", "relu2"),
        "fast_gelu": activation in ("fast_gelu", "gelu_pytorch_tanh"),
        "bias_gelu_fusion": bool(fields.get("bias_activation_fusion")),
        "untie_embeddings_and_output_weights": not fields["share_embeddings_and_output_weights"],
        "use_rope_scaling": bool(factor and factor != 1) or bool(fields.get("rope_scaling")),
        "rope_scaling_factor": factor or fields.get("rope_scaling_factor"),
    }
