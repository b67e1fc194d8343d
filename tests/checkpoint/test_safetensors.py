"""Damaged safetensors headers, with the format's own library as the judge."""

import json
import random
import tracemalloc

import pytest
import torch
from checkpoint.samples import whole
from safetensors import SafetensorError
from safetensors.torch import load, save

from gpt3dist.checkpoint.safetensors_file import read_safetensors
from gpt3dist.errors import CheckpointError

TENSORS = {
    "matrix": torch.arange(12.0).view(3, 4),
    "vector": torch.arange(5, dtype=torch.bfloat16),
    "scalar": torch.tensor(7, dtype=torch.int8),
    "empty": torch.zeros(0, 3),
}
FILE = save(TENSORS, {"format": "pt"})
END = 8 + int.from_bytes(FILE[:8], "little")
ODD = [None, True, -1, 0, 1, 4, 2.0, 1e400, 2**63, 10**400, "", "F16", "F4", [], {}, [0, 2**62, 8]]


def framed(header):
    return len(header).to_bytes(8, "little") + header + FILE[END:]


def with_damaged_bytes(choice):
    data, place = bytearray(FILE), choice.randrange(END)
    kinds = [b"", choice.randbytes(1), choice.choice([b"0", b"9", b"-", b"[", b'"', b","])]
    data[place : place + choice.randrange(3)] = choice.choice(kinds)
    return bytes(data[: choice.choice([None, None, None, choice.randrange(len(data))])])


def with_an_odd_value(choice):
    holder = root = [json.loads(FILE[8:END])]
    key = 0
    while isinstance(inner := holder[key], dict | list) and inner and choice.random() < 0.85:
        holder, key = (
            inner,
            choice.choice([*inner] if isinstance(inner, dict) else range(len(inner))),
        )
    holder[key] = choice.choice(ODD)
    return framed(json.dumps(root[0]).encode())


def read(path):
    return {name: whole(tensor) for name, tensor in read_safetensors(path).items()}


@pytest.mark.parametrize("damage", [with_damaged_bytes, with_an_odd_value])
def test_a_damaged_header_opens_as_in_the_library_or_is_named(damage, tmp_path):
    path, opened = tmp_path / "model.safetensors", 0
    for seed in range(600):
        path.write_bytes(data := damage(random.Random(seed)))
        try:
            ours = read(path)
        except CheckpointError as error:
            assert str(path) in str(error), seed
            continue
        opened += 1
        try:
            theirs = load(data)
        except SafetensorError:  # the library also checks __metadata__, which is not used here
            theirs = TENSORS
        torch.testing.assert_close(ours, theirs, atol=0, rtol=0, msg=f"seed {seed}")
    assert 0 < opened < 300


@pytest.mark.parametrize(
    "data",
    [
        (99_000_000).to_bytes(8, "little") + FILE[8:],
        framed(b"[" * 100_000),
        framed(
            b'{"a": {"dtype": "U8", "data_offsets": [0, 0], "shape": [%s0]}}' % (b"9999," * 9999)
        ),
        framed(FILE[8:END].replace(b'"vector"', b'"matrix"')),
        FILE + b"\0",
    ],
    ids=["length", "nesting", "dimensions", "repeated name", "extra bytes"],
)
def test_a_claim_in_the_header_takes_no_memory(data, tmp_path):
    (path := tmp_path / "model.safetensors").write_bytes(data)
    tracemalloc.start()
    try:
        with pytest.raises(CheckpointError, match="truncated or damaged"):
            read(path)
        assert tracemalloc.get_traced_memory()[1] < 4 << 20
    finally:
        tracemalloc.stop()
