"""Stored jobs hold these hashes, so none of them may ever change."""

import dataclasses
import json
import shutil

import pytest
from checkpoint.samples import DATA, edit_json
from conftest import GPT2, SMOLLM, TINY

from gpt3dist.checkpoint import open_checkpoint, resolve
from gpt3dist.model.config import GPT3Config
from gpt3dist.model.rope import RopeConfig
from gpt3dist.text import load_tokenizer

GPT, LLAMA = DATA / "gpt_torch", DATA / "llama_torch_dist"
STORED_BY_0_3_0 = {
    TINY: "bf8903339c7e95373b449d2751fadcfb8594aec371af2a9da7d73be88847d125",
    GPT: "b203248f928d48fa91d9f82b1bbae33ef9d459073880eed417095c8fe7a3482a",
    LLAMA: "53145c663521fdfc820c59abc21af8b81a4fa75046b26ba313e00fd23031f0ae",
    GPT2: "2d514b506459e42a14e0b2f9c053465bbc8740bc63484241de5f1db33e2cae53",
    SMOLLM: "bf4f1a0ed226e1bdd1749cdd44ab42bdd5937c512b973097fc03b7453bd8350a",
}


@pytest.mark.parametrize("model", STORED_BY_0_3_0, ids=lambda model: str(model).split("/")[-1])
def test_fingerprints_are_those_of_stored_jobs(model):
    assert open_checkpoint(model).fingerprint() == STORED_BY_0_3_0[model]


def test_new_settings_leave_the_fingerprint_and_are_listed_beside_it():
    @dataclasses.dataclass(frozen=True, kw_only=True)
    class LaterRope(RopeConfig):
        sections: int = 1

    @dataclasses.dataclass(frozen=True, kw_only=True)
    class LaterConfig(GPT3Config):
        lanes: int = 0

    now = open_checkpoint(LLAMA)
    rope = LaterRope(**vars(now.config.rope), sections=3)
    config = LaterConfig(**vars(now.config) | {"rope": rope}, lanes=8)
    later = dataclasses.replace(now, config=config, generation={"typical_p": 0.5})
    assert later.fingerprint() == STORED_BY_0_3_0[LLAMA]
    news = {"sections": 3, "lanes": 8, "generation": {"typical_p": 0.5}}
    assert later.further_settings() == now.further_settings() | news


def test_the_way_a_tokenizer_is_serialized_does_not_count(tmp_path):
    """GPT-2's published tokenizer.json has merges as strings, and omits later fields."""
    checkpoint = open_checkpoint(TINY)
    tokenizer = load_tokenizer(resolve(GPT2))
    before = dataclasses.replace(checkpoint, tokenizer=tokenizer).fingerprint()
    tokenizer.save(tmp_path)
    published = json.loads((tmp_path / resolve(GPT2) / "tokenizer.json").read_bytes())
    (tmp_path / "tokenizer.json").write_text(json.dumps(published, indent=1, sort_keys=True))
    edit_json(tmp_path / "tokenizer_config.json", padding_side="left")
    tokenizer.save = lambda folder: shutil.copytree(tmp_path, folder, dirs_exist_ok=True)
    assert dataclasses.replace(checkpoint, tokenizer=tokenizer).fingerprint() == before
