"""Megatron's other expert classes and layouts, made by rearranging what SequentialMLP saved.

TEGroupedMLP needs Transformer Engine, and GroupedMLP's forward pass a GPU kernel.
"""

import copy
import json
import re

import pytest
import torch
import transformers
from checkpoint.samples import DATA, assert_same_logits, assert_same_tensors, save_torch

from gpt3dist.checkpoint import convert, open_checkpoint
from gpt3dist.errors import CheckpointError

MIXTRAL, RANK_FILE = DATA / "mixtral_ep2_torch", "model_optim_rng.pt"
EXPERT = re.compile(r"(.*\.experts\.)local_experts\.(\d+)\.linear_fc(\d)\.weight")


def as_te_grouped(state):
    return {EXPERT.sub(r"\1linear_fc\3.weight\2", name): state[name] for name in state}


def as_grouped(state):
    """GroupedMLP views weight1 as [experts, hidden, -1] and weight2 as [experts, -1, hidden]."""
    stacks, rest = {}, {}
    for name, tensor in state.items():
        if match := EXPERT.fullmatch(name):
            stacks.setdefault(f"{match[1]}weight{match[3]}", []).append(tensor.T)
        else:
            rest[name] = tensor
    for name, matrices in stacks.items():
        shape = (len(matrices[0]), -1) if name.endswith("1") else (-1, matrices[0].shape[1])
        rest[name] = torch.stack(matrices).reshape(shape)
    return rest


@pytest.mark.parametrize("rearranged", [dict, as_te_grouped, as_grouped])
@pytest.mark.parametrize(("expert_tp", "ep", "pp"), [(2, 1, 1), (2, 4, 2), (1, 2, 1), (1, 4, 2)])
def test_each_class_at_any_degrees(rearranged, expert_tp, ep, pp, tmp_path):
    shards = {}
    for tp in {2, expert_tp}:
        convert(MIXTRAL, tmp_path / str(tp), to="megatron", tp=tp)
        files = sorted((tmp_path / str(tp)).glob(f"release/*/{RANK_FILE}"))
        shards[tp] = [torch.load(file, weights_only=False) for file in files]
    args = copy.copy(shards[2][0]["args"])
    args.expert_tensor_parallel_size, args.expert_model_parallel_size = expert_tp, ep
    args.pipeline_model_parallel_size, args.tokenizer_type = pp, None
    local, layers = args.num_experts // ep, args.num_layers // pp
    for rank in range(expert_tp * ep):
        dense, part = shards[2][rank % 2]["model"], rank // expert_tp
        state = {name: dense[name] for name in dense if not EXPERT.fullmatch(name)}
        for name, tensor in shards[expert_tp][rank % expert_tp]["model"].items():
            if (match := EXPERT.fullmatch(name)) and int(match[2]) // local == part:
                state[
                    EXPERT.sub(rf"\1local_experts.{int(match[2]) % local}.linear_fc\3.weight", name)
                ] = tensor
        for stage in range(pp):
            own = {}
            for name, tensor in state.items():
                if layer := re.match(r"decoder\.layers\.(\d+)", name):
                    if int(layer[1]) // layers == stage:
                        own[name.replace(layer[0], f"decoder.layers.{int(layer[1]) % layers}")] = (
                            tensor
                        )
                elif stage == (0 if name.startswith("embedding") else pp - 1):
                    own[name] = tensor
            folder = (
                f"mp_rank_{rank % 2:02d}" + f"_{stage:03d}" * (pp > 1) + f"_{part:03d}" * (ep > 1)
            )
            content = {"args": args, "checkpoint_version": 3.0, "model": rearranged(own)}
            save_torch(content, tmp_path / "run" / folder / RANK_FILE)
    assert_same_tensors(open_checkpoint(tmp_path / "run"), open_checkpoint(MIXTRAL))


@pytest.mark.parametrize(
    ("name", "family"),
    [
        ("mixtral_ep2_torch", "mixtral"),
        ("qwen2moe_ep2_torch_dist", "qwen2_moe"),
        ("glm_tp2_torch_dist", "glm4_moe"),
    ],
)
def test_it_exports_to_the_family_that_fits_and_back(name, family, tmp_path):
    convert(DATA / name, tmp_path / "hf")
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "hf")
    assert model.config.model_type == family
    assert_same_logits(DATA / name, model)
    convert(tmp_path / "hf", tmp_path / "megatron", to="megatron", tp=2)
    assert_same_tensors(open_checkpoint(tmp_path / "megatron"), open_checkpoint(DATA / name))


@pytest.mark.parametrize(
    "settings",
    [
        {"moe_expert_capacity_factor": 1.25},
        {"moe_apply_probs_on_input": True},
        {"moe_latent_size": 16},
        {"moe_router_load_balancing_type": "sinkhorn"},
        {"moe_router_group_topk": 1, "moe_router_num_groups": 2},
        {"moe_a_later_setting": 3},
        {"moe_layer_freq": [1]},
        {"expert_tensor_parallel_size": 2},
        {"activation_func_clamp_value": 10.0},
    ],
    ids=lambda settings: next(iter(settings)),
)
def test_what_changes_the_result_is_refused_by_name(settings, tmp_path):
    (tmp_path / "iter_0000010").symlink_to(MIXTRAL / "iter_0000010")
    (tmp_path / "args_override.json").write_text(json.dumps(settings))
    with pytest.raises(CheckpointError, match=next(iter(settings))):
        open_checkpoint(tmp_path)
