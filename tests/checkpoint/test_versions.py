"""A trainer replaces the files while they are in use."""

import os
import resource
import shutil

import pytest
from checkpoint.samples import DATA, assert_same_logits, assert_same_tensors, saved, tiny
from parallel.thread_ranks import on_ranks

from gpt3dist import Generator, GPT3Model
from gpt3dist.checkpoint import export, hf, open_checkpoint
from gpt3dist.errors import CheckpointError
from gpt3dist.text import byte_tokenizer


@pytest.fixture
def folders(llama, tmp_path):
    models = {"old": llama, "new": tiny("llama", seed=1)}
    return [saved(models[name], tmp_path / name, max_shard_size="100KB") for name in models]


def rename_over(old, new):
    for file in sorted(new.glob("*.safetensors")):
        os.replace(file, old / file.name)


def test_renamed_weights_do_not_reach_a_running_model(folders, llama, tmp_path):
    old, new = folders
    fingerprint = open_checkpoint(old).fingerprint()
    with Generator(old, device="cpu") as generator:
        rename_over(old, new)
        generator.save_pretrained(tmp_path / "out")
        assert generator.checkpoint.fingerprint() == fingerprint
        assert generator.checkpoint.files.replaced()
    assert_same_logits(tmp_path / "out", llama)


@pytest.mark.parametrize("name", ["gpt_torch", "llama_torch_dist"])
def test_a_deleted_megatron_checkpoint_is_still_read(name, tmp_path):
    checkpoint = open_checkpoint(shutil.copytree(DATA / name, tmp_path / "run"))
    shutil.rmtree(tmp_path / "run")
    assert_same_tensors(checkpoint, open_checkpoint(DATA / name))


def test_a_rename_between_two_shards_is_an_error(folders, monkeypatch):
    read = hf.read_weight_file

    def read_then_rename(path):
        tensors = read(path)
        rename_over(*folders)
        return tensors

    monkeypatch.setattr(hf, "read_weight_file", read_then_rename)
    with pytest.raises(CheckpointError, match="changed while"):
        open_checkpoint(folders[0])


def test_overwriting_in_place_is_an_error_and_exports_nothing(folders, tmp_path):
    old, new = folders
    checkpoint = open_checkpoint(old)
    for file in new.glob("*.safetensors"):
        shutil.copyfile(file, old / file.name)
    for use in (checkpoint.fingerprint, lambda: export(checkpoint, tmp_path / "out")):
        with pytest.raises(CheckpointError, match="changed while"):
            use()
    assert not (tmp_path / "out").exists()


def test_files_that_cannot_be_kept_open_are_checked_by_name(folders, llama, monkeypatch):
    monkeypatch.setattr(resource, "getrlimit", lambda kind: (4, 4))
    assert_same_logits(checkpoint := open_checkpoint(folders[0]), llama)
    rename_over(*folders)
    with pytest.raises(CheckpointError, match="changed while"):
        checkpoint.fingerprint()


def test_training_ranks_may_open_copies_but_not_different_weights(folders, tmp_path):
    def load(*places):
        def rank(group):
            return GPT3Model.from_pretrained(places[group.rank], tp_group=group, device="cpu")

        return on_ranks(2, rank)

    assert len(load(folders[0], shutil.copytree(folders[0], tmp_path / "copy"))) == 2
    with pytest.raises(CheckpointError, match="different versions"):
        load(*folders)


def test_a_trained_model_saves_after_its_source_is_gone(folders, tmp_path):
    byte_tokenizer().save(folders[0])
    model = GPT3Model.from_pretrained(folders[0], device="cpu")
    shutil.rmtree(folders[0])
    model.save_pretrained(tmp_path / "out")
    assert open_checkpoint(tmp_path / "out").load_tokenizer().vocab_size == 257
