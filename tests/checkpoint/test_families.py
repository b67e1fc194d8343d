"""Every Hugging Face family against transformers, with settings that are not its defaults."""

import copy
import functools

import peft
import pytest
import torch
import transformers
from checkpoint.samples import (
    FFN,
    HIDDEN,
    IDS,
    VOCABULARY,
    assert_same_logits,
    assert_same_tensors,
    edit_json,
    logits,
    saved,
    tiny,
    whole,
)
from safetensors.torch import load_file, save_file

from gpt3dist import Generator
from gpt3dist.checkpoint import convert, open_checkpoint, state_dict
from gpt3dist.checkpoint.families import MODEL_TYPES, get_family
from gpt3dist.text import byte_tokenizer

WINDOW = {"sliding_window": 5}  # IDS has 20 tokens
MIXED = WINDOW | {"layer_types": ["full_attention", "sliding_attention"] * 2}
SWITCHED = WINDOW | {"use_sliding_window": True}
BIASES = {"attention_bias": True, "mlp_bias": True}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}
GEMMA3 = WINDOW | {"sliding_window_pattern": 2, "query_pre_attn_scalar": 20}
GEMMA3 |= {"rope_scaling": {"rope_type": "linear", "factor": 4.0}, "rope_local_base_freq": 50.0}
GRANITE = {"embedding_multiplier": 3.0, "residual_multiplier": 0.4}
GRANITE |= {"attention_multiplier": 0.2, "logits_scaling": 3.0}
CASES = {  # a model_type, and after a dash its variant
    "bloom": {"num_attention_heads": 6, "hidden_size": 48},
    "bloom-residual": {"apply_residual_connection_post_layernorm": True},
    "falcon": {"bias": True},
    "falcon-new": {"new_decoder_architecture": True, "num_kv_heads": 2, "ffn_hidden_size": 72},
    "falcon-alibi": {"alibi": True, "multi_query": False, "parallel_attn": False, "bias": True},
    "gemma": {"attention_bias": True},
    "gemma2": WINDOW | {"attn_logit_softcapping": 0.5, "final_logit_softcapping": 2.0},
    "gemma3": GEMMA3,
    "gemma3_text": GEMMA3 | {"final_logit_softcapping": 2.0},
    "glm4_moe": {"n_group": 4, "topk_group": 2, "num_experts_per_tok": 3, "n_shared_experts": 2}
    | {"routed_scaling_factor": 1.5, "use_qk_norm": True, "attention_bias": True},
    "gpt2": {"scale_attn_by_inverse_layer_idx": True, "activation_function": "relu"},
    "gpt_bigcode": {"n_inner": 72},
    "gpt_bigcode-heads": {"multi_query": False, "scale_attn_weights": False},
    "gpt_neo": {"window_size": 5},
    "gpt_neox": {"rotary_pct": 0.5, "rotary_emb_base": 500},
    "gpt_neox-sequential": {"use_parallel_residual": False, "attention_bias": False},
    "gpt_oss": WINDOW | {"num_experts_per_tok": 3},
    "gptj": {"n_inner": 72},
    "granite": GRANITE | BIASES,
    "granitemoe": GRANITE | {"num_experts_per_tok": 3, "tie_word_embeddings": True},
    "llama": BIASES | {"hidden_act": "gelu", "head_dim": 12},
    "ministral": MIXED,
    "mistral": WINDOW,
    "mixtral": WINDOW | {"num_local_experts": 5},
    "nemotron": BIASES | {"partial_rotary_factor": 0.75},
    "olmo2": {"attention_bias": True},
    "olmo3": WINDOW | {"rope_scaling": YARN},
    "olmoe": {"clip_qkv": 0.8, "num_experts_per_tok": 3},
    "opt": {"enable_bias": False},
    "opt-350m": {"do_layer_norm_before": False, "word_embed_proj_dim": 24},
    "phi": {"qk_layernorm": True},
    "phi3": WINDOW | {"partial_rotary_factor": 0.5},
    "qwen2": SWITCHED | {"max_window_layers": 2},
    "qwen2_moe": SWITCHED | {"mlp_only_layers": [1]},
    "qwen3": {"head_dim": 16, "attention_bias": True},
    "qwen3_moe": SWITCHED | {"decoder_sparse_step": 2, "norm_topk_prob": True, "head_dim": 12},
    "smollm3": SWITCHED | {"no_rope_layer_interval": 2},
    "starcoder2": WINDOW,
}
every_case = pytest.mark.parametrize("name", CASES)


@pytest.fixture(scope="module")
def case(tmp_path_factory):
    @functools.cache
    def model_and_folder(name):
        model = tiny(name.partition("-")[0], **copy.deepcopy(CASES[name]))
        return model, saved(model, tmp_path_factory.mktemp(name))

    return model_and_folder


def test_every_family_has_a_case():
    assert {name.partition("-")[0] for name in CASES} == set(MODEL_TYPES)


@every_case
def test_it_matches_transformers_with_the_same_bits_at_any_degree_and_batch(name, case):
    model, folder = case(name)
    assert_same_logits(folder, model)  # on the torch back end
    options = {"max_new_tokens": 6, "temperature": 0, "logprobs": True, "ignore_eos": True}
    results = []
    for tp, prompts in ((1, [IDS]), (3, [IDS[5:], IDS, IDS[:0:-1]]), (5, [IDS])):
        with Generator(folder, device="cpu", tp=tp, threads=1, kv_memory=2**22) as generator:
            found = generator.generate(prompts, **options)[prompts.index(IDS)]
        results.append((found.tokens, found.logprobs))
    assert results[0] == results[1] == results[2]
    tokens, logprobs = results[0]
    expected = logits(model, [*IDS, *tokens[:-1]])[len(IDS) - 1 :].log_softmax(-1)
    assert list(tokens) == expected.argmax(-1).tolist()
    torch.testing.assert_close(torch.tensor(logprobs), expected.amax(-1), atol=1e-4, rtol=0)


@every_case
def test_its_export_is_the_same_model(name, case, tmp_path):
    model, folder = case(name)
    convert(folder, tmp_path / "out")
    again = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path / "out", attn_implementation="eager"
    )
    assert_same_logits(again, model)
    source, exported = open_checkpoint(folder), open_checkpoint(tmp_path / "out")
    assert exported.config == source.config
    assert_same_tensors(exported, source)
    files = [load_file(path / "model.safetensors") for path in (folder, tmp_path / "out")]
    assert name == "gemma3" or files[0].keys() == files[1].keys()
    again.load_state_dict(state_dict(source))
    assert_same_logits(again, model)


@pytest.mark.parametrize("name", [kind for kind in MODEL_TYPES if get_family(kind).in_memory])
def test_the_names_that_transformers_has_in_memory(name, case, tmp_path):
    model, folder = case(name)
    saved(model, tmp_path, save_original_format=False)
    assert_same_tensors(open_checkpoint(tmp_path), open_checkpoint(folder))


@pytest.mark.parametrize("name", MODEL_TYPES)
def test_an_adapter_matches_peft(name, case, tmp_path):
    model, folder = case(name)
    linear = (torch.nn.Linear, transformers.Conv1D)
    targets = [path for path, module in model.named_modules() if isinstance(module, linear)]
    targets = [path for path in targets if ".1." in path and "vision" not in path]
    torch.manual_seed(0)
    settings = peft.LoraConfig(r=2, target_modules=targets, init_lora_weights=False)
    adapted = peft.get_peft_model(copy.deepcopy(model), settings).eval()
    adapted.save_pretrained(tmp_path)
    assert (logits(adapted) - logits(model)).abs().max() > 0.01
    assert_same_logits(open_checkpoint(folder, lora=tmp_path), adapted)


def test_an_adapter_on_one_expert_in_the_names_of_transformers_4(case, tmp_path):
    model, folder = case("mixtral")
    torch.manual_seed(0)
    down, up = torch.randn(2, HIDDEN), torch.randn(FFN, 2)
    stem = "base_model.model.model.layers.1.block_sparse_moe.experts.3.w3.lora_"
    peft.LoraConfig(r=2, lora_alpha=1).save_pretrained(tmp_path)
    adapter = {f"{stem}A.weight": down, f"{stem}B.weight": up}
    save_file(adapter, tmp_path / "adapter_model.safetensors")
    merged = copy.deepcopy(model)
    merged.model.layers[1].mlp.experts.gate_up_proj.data[3, FFN:] += up @ down / 2
    assert (logits(merged) - logits(model)).abs().max() > 0.01
    assert_same_logits(open_checkpoint(folder, lora=tmp_path), merged)


@pytest.mark.parametrize("name", ["gpt_neox", "opt-350m", "granitemoe", "qwen2_moe", "gpt_oss"])
def test_an_int8_export_holds_the_weights_to_half_a_step(name, case, tmp_path):
    _, folder = case(name)
    convert(folder, tmp_path / "out", quantize="int8")
    source, exported = open_checkpoint(folder), open_checkpoint(tmp_path / "out")
    assert exported.config.quantization == "int8"
    for key, tensor in source.tensors.items():
        error = whole(exported.tensors[key]) - whole(tensor)
        assert error.abs().max() <= whole(tensor).abs().max() / 253, key


def test_a_head_bias_grows_with_the_vocabulary(case):
    model, folder = case("phi")
    grown = open_checkpoint(folder, tokenizer=byte_tokenizer(VOCABULARY + 9))
    assert grown.config.vocab_size == VOCABULARY + 9
    torch.testing.assert_close(logits(grown)[:, :VOCABULARY], logits(model), atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", ["gemma3_text", "olmo3"])
def test_rope_by_layer_type_in_the_spelling_of_transformers_4(name, case, tmp_path):
    model, _ = case(name)
    old = {key: value for key, value in CASES[name].items() if key.startswith("rope")}
    edit_json(saved(model, tmp_path) / "config.json", remove=["rope_parameters"], **old)
    assert_same_logits(tmp_path, model)


def test_zero_centred_gains_keep_their_bits_through_a_16_bit_export(case, tmp_path):
    model, folder = case("gemma")
    convert(folder, tmp_path / "out", dtype="bfloat16")
    stored = load_file(tmp_path / "out" / "model.safetensors")["model.norm.weight"]
    assert torch.equal(stored, model.model.norm.weight.bfloat16())
