"""Damaged pickles, zip files and torch_dist indexes open, or are named in an error."""

import io
import pickle
import random
import shutil
import tracemalloc
import zipfile

import pytest
import torch
from checkpoint.samples import DATA, whole

from gpt3dist.checkpoint import open_checkpoint
from gpt3dist.checkpoint.torch_file import read_torch, tensors_in
from gpt3dist.errors import CheckpointError

STATE = {"model": {"a": torch.arange(12.0).view(3, 4), "b": torch.ones(5).half()}, "step": (1, "x")}


def mutations(data, count, seed):
    """Changed bytes, extreme numbers, and ranges that are lost, repeated or cut off."""
    rng = random.Random(seed)
    for _ in range(count):
        at, size = rng.randrange(len(data)), rng.choice([1, 1, 2, 4, 8])
        before, after = data[:at], data[at + size :]
        yield rng.choice(
            [
                before + rng.randbytes(size) + after,
                before + bytes([data[at] ^ 1 << rng.randrange(8)]) + data[at + 1 :],
                before + rng.choice([b"\xff", b"\x7f", b"\x00", b"r"]) * size + after,
                before + after,
                before + data[max(at - 40, 0) :],
                before,
            ]
        )


def saved_bytes(**options):
    torch.save(STATE, buffer := io.BytesIO(), **options)
    return buffer.getvalue()


def with_pickle(change):
    """The archive around a changed data.pkl, with a checksum that fits it."""
    with zipfile.ZipFile(io.BytesIO(saved_bytes())) as source:
        records = {name: source.read(name) for name in source.namelist()}
    for data in change(records["archive/data.pkl"]):
        with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
            for name, content in (records | {"archive/data.pkl": data}).items():
                archive.writestr(name, content)
        yield buffer.getvalue()


@pytest.fixture
def bounded_memory():
    tracemalloc.start()
    yield
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 32 << 20


def refusals(path, contents, read):
    count = 0
    for content in contents:
        path.write_bytes(content)
        try:
            read()
        except CheckpointError as error:
            assert str(path.parent) in str(error) and "\n" not in str(error)
            count += 1
    return count


@pytest.mark.usefixtures("bounded_memory")
@pytest.mark.parametrize("part", ["zip", "pickle", "legacy"])
def test_damaged_files_of_torch_save(part, tmp_path):
    contents = {
        "zip": mutations(saved_bytes(), 400, seed=1),
        "pickle": with_pickle(lambda data: mutations(data, 400, seed=2)),
        "legacy": mutations(saved_bytes(_use_new_zipfile_serialization=False), 400, seed=3),
    }[part]

    def read():
        if isinstance(content := read_torch(tmp_path / "rank.pt"), dict):
            for tensor in tensors_in(content).values():
                whole(tensor)

    assert 100 < refusals(tmp_path / "rank.pt", contents, read) < 400


def test_damaged_torch_dist_metadata(tmp_path):
    folder = shutil.copytree(DATA / "gpt_torch_dist_mcore021", tmp_path / "run") / "iter_0000010"
    contents = mutations((folder / ".metadata").read_bytes(), 200, seed=4)

    def read():
        for tensor in open_checkpoint(folder).tensors.values():
            whole(tensor)

    assert 50 < refusals(folder / ".metadata", contents, read) < 200


@pytest.mark.usefixtures("bounded_memory")
@pytest.mark.parametrize(
    "data",
    [
        b"}r\xff\xff\xff\x0f.",  # a memo index for which CPython would clear 4 GB
        b"}p268435455\n.",
        b"\x96\xff\xff\xff\x7f\x00\x00\x00\x00.",  # a bytearray of 2 GB
        b"}K\x01" * 5000 + b"}" + b"s" * 5000 + b".",  # dicts 5,000 deep
        b"}q\x00K\x01h\x00s.",  # a dict that holds itself
    ],
    ids=["memo", "text memo", "length", "deep", "cycle"],
)
def test_pickles_that_would_exhaust_memory_or_the_stack(data, tmp_path):
    path = tmp_path / "rank.pt"
    assert refusals(path, with_pickle(lambda _: [data]), lambda: read_torch(path)) == 1


def test_dicts_that_share_their_items_are_not_expanded(tmp_path):
    tree = {}
    for _ in range(30):
        tree = dict.fromkeys("abcd", tree)
    (tmp_path / "rank.pt").write_bytes(next(with_pickle(lambda _: [pickle.dumps(tree)])))
    with pytest.raises(ValueError, match="too large"):
        tensors_in(read_torch(tmp_path / "rank.pt"))


def test_a_changed_pickle_fails_its_checksum(tmp_path):
    strides = saved_bytes().replace(b"K\x04K\x01\x86", b"K\x01K\x03\x86")
    (tmp_path / "rank.pt").write_bytes(strides)
    with pytest.raises(CheckpointError, match=r"data\.pkl fails its checksum"):
        read_torch(tmp_path / "rank.pt")


def test_a_file_saved_without_checksums_opens(tmp_path):
    torch.serialization.set_crc32_options(False)
    try:
        torch.save(STATE, tmp_path / "rank.pt")
    finally:
        torch.serialization.set_crc32_options(True)
    assert torch.equal(whole(read_torch(tmp_path / "rank.pt")["model"]["a"]), STATE["model"]["a"])


def test_chunks_that_overlap_are_refused(tmp_path):
    folder = shutil.copytree(DATA / "llama_torch_dist", tmp_path / "run") / "iter_0000010"
    metadata, key = pickle.loads((folder / ".metadata").read_bytes()), "output_layer.weight"
    chunk = max(metadata.state_dict_metadata[key].chunks, key=lambda chunk: chunk.offsets)
    (index,) = [i for i in metadata.storage_data if (i.fqn, i.offset) == (key, chunk.offsets)]
    chunk.offsets = torch.Size([chunk.offsets[0] - 1, 0])
    metadata.storage_data[type(index)(key, chunk.offsets)] = metadata.storage_data.pop(index)
    (folder / ".metadata").write_bytes(pickle.dumps(metadata))
    with pytest.raises(CheckpointError, match=f"chunks of {key} do not make up"):
        open_checkpoint(folder)


@pytest.mark.parametrize(
    "nesting",
    [pickle.TUPLE1 * 500_000, (pickle.DUP + pickle.TUPLE2) * 100, b"q\x000h\x00\x85" * 200_000],
    ids=["deep", "doubling", "through the memo"],
)
def test_a_deeply_nested_key_is_refused_before_it_is_hashed(nesting, tmp_path):
    key = pickle.EMPTY_TUPLE + nesting
    with zipfile.ZipFile(tmp_path / "rank.pt", "w") as archive:
        archive.writestr("rank/data.pkl", b"\x80\x02}" + key + pickle.NONE + b"s.")
    with pytest.raises(CheckpointError, match=r"rank\.pt .*nested too deeply"):
        read_torch(tmp_path / "rank.pt")
