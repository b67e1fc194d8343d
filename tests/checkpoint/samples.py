"""Tiny transformers models, and the logits of a checkpoint."""

import json
from pathlib import Path

import torch
import transformers
from native.small_models import program

from gpt3dist.checkpoint import open_checkpoint
from gpt3dist.model.layout import Shard
from gpt3dist.ops.interface import SingleRank
from gpt3dist.ops.plan import Plan
from gpt3dist.ops.reference import TorchBackend
from gpt3dist.ops.reference.transfer import to_torch
from gpt3dist.ops.weight import Weight
from gpt3dist.training.module import GPT3Module

DATA = Path(__file__).parents[1] / "data"
WRITTEN_BY_MEGATRON_CORE = ["gpt_torch", "gpt_torch_dist_mcore021", "llama_torch_dist"]
WRITTEN_BY_MEGATRON_CORE += ["glm_tp2_torch_dist", "mixtral_ep2_torch", "qwen2moe_ep2_torch_dist"]
VOCABULARY, HIDDEN, HEADS, HEAD_SIZE, FFN, LAYERS = 260, 32, 4, 8, 96, 4
IDS = [0, *torch.randint(257, (18,), generator=torch.Generator().manual_seed(0)).tolist(), 256]
META_NAMES = [
    ("model.", ""),
    ("embed_tokens", "tok_embeddings"),
    ("lm_head", "output"),
    ("input_layernorm", "attention_norm"),
    ("post_attention_layernorm", "ffn_norm"),
    ("self_attn.", "attention.w"),
    ("mlp.gate", "feed_forward.w1"),
    ("mlp.down", "feed_forward.w2"),
    ("mlp.up", "feed_forward.w3"),
    ("_proj", ""),
]
_SMALL = {  # where a class's default does not fit the shape above
    "gpt_neo": {"attention_types": [[["global", "local"], LAYERS // 2]]},
    "gptj": {"rotary_dim": 4},
    "ministral": {"head_dim": HEAD_SIZE},
    **{kind: {"head_dim": 12} for kind in ("gemma", "gemma2", "gemma3_text")},
    "qwen2_moe": {
        "num_experts": 6,
        "moe_intermediate_size": 40,
        "shared_expert_intermediate_size": 72,
    },
    "qwen3_moe": {"num_experts": 12, "moe_intermediate_size": 40},
    "olmoe": {"num_experts": 12},
    "glm4_moe": {"n_routed_experts": 12, "moe_intermediate_size": 40},
    "gpt_oss": {"num_local_experts": 6, "head_dim": 12},
}


def tiny(kind, seed=0, **settings):
    shape = {
        "vocab_size": VOCABULARY,
        "hidden_size": HIDDEN,
        "num_hidden_layers": LAYERS,
        "num_attention_heads": HEADS,
        "max_position_embeddings": 64,
        "bos_token_id": 255,
        "eos_token_id": 256,
        "pad_token_id": None,
    }
    outer, kind = kind, "gemma3_text" if kind == "gemma3" else kind
    known = transformers.CONFIG_MAPPING[kind].__dataclass_fields__
    others = {"intermediate_size": FFN, "ffn_dim": FFN, "num_key_value_heads": 2}
    shape |= {name: value for name, value in others.items() if name in known}
    shape |= _SMALL.get(kind, {})
    config = transformers.AutoConfig.for_model(kind, **shape | settings)
    if outer == "gemma3":
        vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
        vision |= {"num_attention_heads": 1, "image_size": 8, "patch_size": 4}
        config = transformers.Gemma3Config(
            text_config=config, vision_config=vision, mm_tokens_per_image=4
        )
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    generator = torch.Generator().manual_seed(seed)
    choice_biases = [pair for pair in model.named_buffers() if "e_score" in pair[0]]
    for name, parameter in [*model.named_parameters(), *choice_biases]:
        centred = kind.startswith(("gemma", "nemotron"))
        gain = parameter.ndim == 1 and name.endswith("weight") and not centred
        parameter.data.normal_(float(gain), 0.2, generator=generator)
    return model.eval()


def saved(model, folder, **options):
    model.save_pretrained(folder, **options)
    return folder


@torch.no_grad()
def logits(source, ids=IDS):
    """Of a transformers model, an opened checkpoint or a folder."""
    if isinstance(source, torch.nn.Module):
        return source(torch.tensor([ids])).logits[0]
    checkpoint = open_checkpoint(source) if isinstance(source, Path) else source
    if (config := checkpoint.config).experts:  # such a model has no torch module
        rows, ops = range(len(ids)), TorchBackend("float32", None)
        plan = Plan.build(ids, rows, [0] * len(ids), rows, range(8))
        return program(config, ops, tensors=checkpoint.tensors, rows=64).run(plan).values
    model = GPT3Module(Shard(checkpoint.config), checkpoint.tensors, SingleRank())
    return model.eval()(torch.tensor([ids])).logits[0]


def whole(tensor):
    """One of a checkpoint's tensors as a torch tensor, dequantized if need be."""
    return to_torch(tensor.dequantize() if isinstance(tensor, Weight) else tensor[()])


def assert_same_logits(ours, theirs, ids=IDS):
    torch.testing.assert_close(logits(ours, ids), logits(theirs, ids), atol=1e-4, rtol=0)


def assert_same_tensors(first, second):
    read = [{name: whole(c.tensors[name]) for name in c.tensors} for c in (first, second)]
    torch.testing.assert_close(*read, atol=0, rtol=0)


def edit_json(path, remove=(), **changes):
    content = json.loads(path.read_text()) | changes
    path.write_text(json.dumps({key: content[key] for key in content if key not in remove}))


def truncate(path, lost=100):
    path.write_bytes(path.read_bytes()[:-lost])


def legacy_state(model, rank=0, tp=1, version=3.0):
    """A GPT-2's tensors as rank `rank` of Megatron's legacy model holds them, in flat dicts."""

    def qkv(tensor):  # [3 * hidden, ...] as this rank's [3, heads, size, ...]
        parts = tensor.unflatten(0, (3, HEADS, HEAD_SIZE)).chunk(tp, 1)[rank]
        order = {0: (0, 1, 2), 1: (1, 2, 0)}.get(version, (1, 0, 2))
        return parts.movedim(order, (0, 1, 2)).flatten(0, 2)

    body, stack = model.transformer, {}
    for number, block in enumerate(body.h):
        attention, mlp = block.attn, block.mlp
        modules = {
            "input_layernorm": (block.ln_1.weight, block.ln_1.bias),
            "self_attention.query_key_value": (
                qkv(attention.c_attn.weight.T),
                qkv(attention.c_attn.bias),
            ),
            "self_attention.dense": (
                attention.c_proj.weight.chunk(tp)[rank].T,
                attention.c_proj.bias,
            ),
            "post_attention_layernorm": (block.ln_2.weight, block.ln_2.bias),
            "mlp.dense_h_to_4h": (mlp.c_fc.weight.T.chunk(tp)[rank], mlp.c_fc.bias.chunk(tp)[rank]),
            "mlp.dense_4h_to_h": (mlp.c_proj.weight.chunk(tp)[rank].T, mlp.c_proj.bias),
        }
        for name, (weight, bias) in modules.items():
            stack[f"layers.{number}.{name}.weight"] = weight.detach()
            stack[f"layers.{number}.{name}.bias"] = bias.detach()
    stack |= {f"final_layernorm.{name}": value for name, value in body.ln_f.state_dict().items()}
    embedding = {
        "word_embeddings.weight": body.wte.weight.detach().chunk(tp)[rank],
        "position_embeddings.weight": body.wpe.weight.detach(),
    }
    return embedding, stack


def renamed(state, *changes):
    for old, new in changes:
        state = {name.replace(old, new): tensor for name, tensor in state.items()}
    return state


def prefixed(prefix, state):
    return {prefix + name: tensor for name, tensor in state.items()}


def save_torch(content, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    torch.save(content, path)
