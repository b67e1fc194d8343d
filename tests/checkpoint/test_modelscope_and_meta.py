"""Layouts whose producers cannot be installed, built here from transformers models."""

import json

import pytest
import tokenizers
import torch
from checkpoint.samples import (
    HEAD_SIZE,
    HEADS,
    HIDDEN,
    LAYERS,
    META_NAMES,
    VOCABULARY,
    assert_same_logits,
    edit_json,
    legacy_state,
    prefixed,
    renamed,
    save_torch,
    tiny,
)
from transformers import AutoModelForCausalLM

from gpt3dist import Generator
from gpt3dist.checkpoint import convert, open_checkpoint
from gpt3dist.checkpoint.meta import describe_meta
from gpt3dist.checkpoint.modelscope import describe_modelscope
from gpt3dist.errors import CheckpointError

SETTINGS = {
    "model_type": "gpt3",
    "vocab_size": VOCABULARY,
    "hidden_size": HIDDEN,
    "intermediate_size": 3072,  # not the MLP's width
    "num_hidden_layers": LAYERS,
    "num_attention_heads": HEADS,
    "max_position_embeddings": 64,
    "layernorm_epsilon": 1e-5,
}


@pytest.fixture
def distributed(gpt2, tmp_path):
    folder = tmp_path / "distributed"
    for rank in range(2):
        embedding, stack = legacy_state(gpt2, rank, 2)
        state = prefixed("language_model.embedding.", embedding)
        state |= prefixed("language_model.encoder.", stack)
        save_torch({"module": state}, folder / "model" / f"mp_rank_0{rank}_model_states.pt")
    options = {"eod_id": 3, "top_k": 0, "top_p": 0.7, "tokens_to_generate": 12}
    (folder / "config.json").write_text(json.dumps(SETTINGS | options))
    (folder / "configuration.json").write_text(json.dumps({"megatron": {"world_size": 8}}))
    words = {"<unk>": 0, "<sep>": 1, "\n": 2, "<|endoftext|>": 3, "今天": 4, "天气": 5}
    vocabulary = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "<unk>"))
    vocabulary.save(str(folder / "tokenizer.json"))
    return folder


def test_modelscope_distributed(gpt2, distributed, tmp_path):
    convert(distributed, tmp_path / "again", to="modelscope", tp=4)
    for folder in (distributed, tmp_path / "again"):
        checkpoint = open_checkpoint(folder)
        assert_same_logits(checkpoint, gpt2)
        assert checkpoint.generation == {"top_p": 0.7, "max_new_tokens": 12}
        assert checkpoint.eos_ids == (3, 1)
        assert describe_modelscope(folder) == checkpoint.config
        assert type(checkpoint.load_tokenizer()).__name__ == "JiebaTokenizer"


def test_modelscope_has_generation_defaults_of_its_own(distributed):
    edit_json(distributed / "config.json", remove=("top_p", "tokens_to_generate"))
    assert open_checkpoint(distributed).generation == {"top_p": 0.9, "max_new_tokens": 100}
    (distributed / "generation_config.json").write_text('{"_from_model_config": true, "top_k": 5}')
    checkpoint = open_checkpoint(distributed)
    assert checkpoint.generation == {"top_k": 5, "top_p": 0.9, "max_new_tokens": 100}
    assert checkpoint.eos_ids == (3, 1)


@pytest.mark.parametrize("zeros", [True, False])
def test_modelscope_padding_is_never_generated(distributed, zeros):
    (distributed / "configuration.json").write_text(
        json.dumps({"preprocessor": {"type": "text-gen-tokenizer"}})  # jieba is slow to start
    )
    for rank, file in enumerate(sorted((distributed / "model").iterdir()) if zeros else ()):
        content = torch.load(file)
        content["module"]["language_model.embedding.word_embeddings.weight"][6 * (1 - rank) :] = 0
        torch.save(content, file)
    with Generator(distributed, tp=1) as generator:
        results = generator.generate([[4, 5]] * 8, top_p=1.0, seed=0)
    assert max(token for result in results for token in result.tokens) < 6


def test_modelscope_lost_shard(distributed):
    (distributed / "model" / "mp_rank_01_model_states.pt").unlink()
    with pytest.raises(CheckpointError, match=r"mp_rank_01_model_states\.pt is missing"):
        open_checkpoint(distributed)


def test_modelscope_plain(tmp_path):
    model = tiny("gpt2", activation_function="gelu")
    embedding, stack = legacy_state(model, version=0)
    state = embedding | prefixed("transformer.", renamed(stack, ("self_attention", "attention")))
    content = {"state_dict": prefixed("model.language_model.", state)}
    torch.save(content, tmp_path / "pytorch_model.bin")
    (tmp_path / "config.json").write_text(json.dumps(SETTINGS))
    assert_same_logits(tmp_path, model)


@pytest.mark.parametrize("embedding_dim", [0, 1])
def test_meta_shards(llama, embedding_dim, tmp_path):
    shards = [{"rope.freqs": torch.ones(4)}, {}]
    for name, tensor in renamed(llama.state_dict(), *META_NAMES).items():
        if ".wq" in name or ".wk" in name:  # the two halves of a head take turns
            tensor = tensor.view(-1, 2, HEAD_SIZE // 2, HIDDEN).transpose(1, 2).flatten(0, 2)
        dim = embedding_dim if name.startswith("tok") else int(".wo" in name or ".w2" in name)
        pieces = tensor.chunk(2, dim) if tensor.ndim == 2 else [tensor] * 2
        for shard, piece in zip(shards, pieces, strict=True):
            shard[name] = piece
    for rank, shard in enumerate(shards):
        save_torch(shard, tmp_path / "7B" / f"consolidated.0{rank}.pth")
    params = {"dim": HIDDEN, "n_layers": LAYERS, "n_heads": HEADS, "n_kv_heads": 2}
    params |= {"vocab_size": -1, "multiple_of": 4, "ffn_dim_multiplier": 1.1, "norm_eps": 1e-6}
    (tmp_path / "7B" / "params.json").write_text(json.dumps(params))
    assert_same_logits(tmp_path / "7B", llama)
    convert(tmp_path / "7B", tmp_path / "hf")
    exported = AutoModelForCausalLM.from_pretrained(tmp_path / "hf")
    torch.testing.assert_close(exported.state_dict(), llama.state_dict(), atol=0, rtol=0)
    assert describe_meta(tmp_path / "7B") is None
    edit_json(tmp_path / "7B" / "params.json", by="me", head_dim=HEAD_SIZE, vocab_size=VOCABULARY)
    assert describe_meta(tmp_path / "7B") == open_checkpoint(tmp_path / "7B").config
    assert_same_logits(tmp_path / "7B", llama)
    edit_json(tmp_path / "7B" / "params.json", use_qk_norm=True)
    with pytest.raises(CheckpointError, match="use_qk_norm"):
        open_checkpoint(tmp_path / "7B")
    edit_json(tmp_path / "7B" / "params.json", use_qk_norm=False)
    (tmp_path / "7B" / "consolidated.01.pth").unlink()
    with pytest.raises(CheckpointError, match=r"consolidated\.01\.pth is missing"):
        open_checkpoint(tmp_path / "7B")
