import random

import pytest
from conftest import GPT2
from text.samples import hub_folder, texts, write_bert, write_sentencepiece

from gpt3dist.text import Detokenizer, byte_tokenizer, load_tokenizer


@pytest.fixture(scope="module", params=["gpt2", "sentencepiece", "bert", "bytes"])
def tokenizer(request, tmp_path_factory):
    if request.param == "bytes":
        return byte_tokenizer()
    if request.param == "gpt2":
        return load_tokenizer(hub_folder(GPT2))
    write = write_bert if request.param == "bert" else write_sentencepiece
    return load_tokenizer(write(tmp_path_factory.mktemp("tokenizer")))


def stream(tokenizer, prompt, tokens, **options):
    detokenizer = Detokenizer(tokenizer, prompt, **options)
    return [*map(detokenizer.push, tokens), detokenizer.flush()]


def test_text_cut_anywhere_streams_without_replacement_characters(tokenizer):
    for text in texts(40):
        ids = tokenizer.encode(text)
        for cut in range(len(ids) + 1):
            chunks = "".join(stream(tokenizer, ids[:cut], ids[cut:]))
            assert "\ufffd" not in chunks
            before = tokenizer.decode(ids[:cut]).removesuffix("\ufffd")
            assert before + chunks == tokenizer.decode(ids)


def test_any_ids_join_to_the_whole_decoding(tokenizer):
    rng = random.Random(0)
    for text in ["", *texts(10)] * 30:
        prompt = tokenizer.encode(text)
        tokens = rng.choices(range(min(tokenizer.vocab_size + 3, 400)), k=rng.randint(0, 12))
        chunks = "".join(stream(tokenizer, prompt, tokens))
        assert tokenizer.decode(prompt) + chunks == tokenizer.decode(prompt + tokens)


def test_an_unfinished_character_is_replaced_only_by_flush():
    assert stream(byte_tokenizer(), [], "a😀".encode()[:-1]) == ["a", "", "", "", "\ufffd"]


def test_sentencepiece_first_space(tmp_path):
    tokenizer = load_tokenizer(write_sentencepiece(tmp_path))
    word = tokenizer.encode("tide", special=False)
    assert "".join(stream(tokenizer, tokenizer.encode("the"), word)) == " tide"
    assert "".join(stream(tokenizer, [tokenizer.bos_id], word)) == "tide"
    assert "".join(stream(tokenizer, [tokenizer.bos_id], word, keep_space=True)) == " tide"
