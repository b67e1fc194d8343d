"""The torch back end's batched attention and selection, against one row at a time."""

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from gpt3dist.checkpoint.presets import read_preset
from gpt3dist.model.layout import Shard
from gpt3dist.model.transformer import Transformer
from gpt3dist.ops.interface import Attention, KVShape, PlanLimits, Rotation, SingleRank
from gpt3dist.ops.plan import Plan, pages_for
from gpt3dist.ops.reference import TorchBackend, selection, tiling
from gpt3dist.ops.reference.attention import PagedBatch
from gpt3dist.ops.reference.selection import TorchLogits, noise
from gpt3dist.ops.selection import NEUTRAL_RECORD, NONE_LEFT, NOT_FINITE, SamplingMetadata


class Operations(TorchDispatchMode):
    """Counts torch's operations, host waits among them, and notes the largest new tensor."""

    count = largest = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        self.count += 1
        if not any(value.alias_info for value in function._schema.returns):
            sizes = [x.numel() for x in tree_leaves(result) if isinstance(x, torch.Tensor)]
            self.largest = max([self.largest, *sizes])
        return result


def plan_of(chunks, seed=0):
    """Each chunk is (first position, rows) of a sequence with pages of its own, in any order."""
    lengths = [pages_for(start + rows) for start, rows in chunks]
    pages = np.random.default_rng(seed).permutation(sum(lengths))
    counts = [rows for _, rows in chunks]
    positions = np.concatenate([start + np.arange(rows) for start, rows in chunks])
    tables = np.repeat(np.cumsum(lengths) - lengths, counts)
    return Plan.build(positions % 250, positions, tables, np.cumsum(counts) - 1, pages)


@pytest.mark.parametrize("seed", range(12))
def test_attention_matches_a_softmax_for_each_row(seed, monkeypatch):
    random, generator = np.random.default_rng(seed), torch.Generator().manual_seed(seed)
    if seed % 2:  # small enough that calls are split and masks are made again
        monkeypatch.setattr(tiling, "_CALL_ELEMENTS", 9000)
    heads = [(0,), (0, 1), (0, 0, 1, 1), (0, 1, 1, 1)][seed % 4]
    spec = Attention(0, 8, heads, 0.4, window=[0, 1, 37][seed % 3])
    chunks = [
        (random.choice([0, 15, 16, 70, 300]), random.choice([1, 1, 1, 3, 4])) for _ in range(9)
    ]
    plan = plan_of([*chunks[:4], (random.integers(40), 150), *chunks[4:]], seed)
    memory = (
        TorchBackend().kv_memory(KVShape(1, spec.kv_heads, 8), len(plan.pages)).fill_(torch.nan)
    )

    def slots(row, start, end):
        positions = np.arange(start, end)
        return 0, plan.pages[plan.tables[row] + positions // 16], ..., positions % 16, slice(None)

    for row in np.unique(plan.tables, return_index=True)[1]:
        past = slots(row, 0, plan.positions[row])
        memory[past] = torch.randn(memory[past].shape, generator=generator)
    q, k, v = (
        torch.randn(plan.rows, count, 8, generator=generator)
        for count in (len(heads), spec.kv_heads, spec.kv_heads)
    )
    found = PagedBatch(plan, memory).attend(q, k, v, spec)
    for row, end in enumerate(plan.positions + 1):
        seen = memory[slots(row, max(0, end - (spec.window or end)), end)]
        assert torch.equal(seen[-1], torch.stack([k[row], v[row]]))
        keys, values = seen[:, :, list(heads)].double().permute(1, 2, 0, 3)
        weights = (q[row, :, None].double() @ keys.mT * spec.scale).softmax(-1)
        torch.testing.assert_close(found[row], (weights @ values)[:, 0].float())


def test_rope_entries_are_looked_up_by_rope_row():
    class Shifted(Plan):
        rope_rows = property(lambda self: self.positions + 5)

    ops, plan, qkv = TorchBackend(), plan_of([(0, 4)]), torch.randn(4, 24)
    table = torch.randn(9, 2, 4)

    def attend(plan, table):
        spec = Attention(0, 8, (0,), 0.3, rotation=Rotation(table, False))
        return ops.attention(PagedBatch(plan, ops.kv_memory(KVShape(1, 1, 8), 1)), qkv, spec, False)

    assert torch.equal(attend(Shifted(plan.data), table), attend(plan, table[5:]))


@pytest.mark.parametrize(
    "chunks",
    [[(0, 3000)], [(20_000, 1), *[(9, 1)] * 500], [(4000, 1)] * 40, [(0, 1000), *[(3, 1)] * 500]],
    ids=["long prompt", "unequal contexts", "long contexts", "unequal rows"],
)
def test_attention_stays_within_its_memory(chunks, monkeypatch):
    monkeypatch.setattr(tiling, "_CALL_ELEMENTS", 1 << 19)
    plan = plan_of(chunks)
    memory = TorchBackend().kv_memory(KVShape(1, 1, 8), len(plan.pages)).zero_()
    with Operations() as operations:
        PagedBatch(plan, memory).attend(*torch.ones(3, plan.rows, 1, 8), Attention(0, 8, (0,), 1))
    assert operations.largest <= 1 << 19 and operations.count < 2000


def test_a_step_takes_the_same_operations_at_any_batch():
    checkpoint, ops = read_preset("tiny"), TorchBackend()
    shard = Shard(checkpoint.config)
    model = Transformer.load(shard, checkpoint.tensors, ops, SingleRank())
    program = ops.compile(
        model.step, ops.kv_memory(shard.kv_shape, 999).zero_(), PlanLimits(*[999] * 3)
    )

    def count(batch):
        chunks = [(0, 9 + n % 7) if n % 2 else (70 + n % 50, 1) for n in range(batch)]
        records = np.repeat(NEUTRAL_RECORD, batch)
        records["row"], records["temperature"], records["top_p"] = range(batch), 0.8, 0.9
        records["top_k"], records["seen"], records["banned"] = 50, (0, 2), (2, 3)
        metadata, twos = (
            SamplingMetadata(records, np.arange(3, dtype=np.int32)),
            np.full(batch // 2, 2),
        )
        with Operations() as operations:
            logits = program.run(plan_of(chunks))
            logits.sample(metadata), logits.best(metadata, twos, 2 * twos)
        return operations.count

    assert count(4) == count(32) == count(128)


@pytest.mark.parametrize("vocabulary", [1, 7, 300])
def test_sampling_matches_a_stable_sort_of_each_row(vocabulary, monkeypatch):
    monkeypatch.setattr(selection, "_SAMPLED_LOGITS", 70 * vocabulary)
    random, records = np.random.default_rng(vocabulary), np.repeat(NEUTRAL_RECORD, 300)
    values = torch.tensor(random.normal(0, 2, (6, vocabulary)), dtype=torch.float32)
    values[0], values[1], values[2, 0], values[3, -1] = 0, values[1].round(), torch.nan, -torch.inf
    records["key"] = random.integers(0, 2**64, 300, np.uint64)
    choices = {
        "row": range(6),
        "temperature": [0, 1e-38, 0.5, 3],
        "top_k": [0, 0, 1, 5, 10**6],
        "top_p": [1, 0.9, 0.5, 1e-9],
        "min_p": [0, 0, 0.1, 1],
    }
    for field, options in choices.items():
        records[field] = random.choice(options, 300)
    records["banned"][::11] = 0, vocabulary
    tokens, _ = TorchLogits(values).sample(
        SamplingMetadata(records, np.arange(vocabulary, dtype=np.int32))
    )

    def expected(record):
        row = values[record["row"]].double()
        if not row.isfinite().all() or record["banned"].any():
            return NONE_LEFT if row.isfinite().all() else NOT_FINITE
        row, ids = row.sort(descending=True, stable=True)
        if not record["temperature"]:
            return ids[0]
        weights = ((row - row[0]) / float(record["temperature"])).exp()
        weights *= row >= row[min(record["top_k"], vocabulary) - 1]
        keep = weights >= float(record["min_p"])
        if record["top_p"] < 1:
            keep[1:] &= weights.cumsum(0)[:-1] < float(record["top_p"]) * weights.sum()
        return ids[(weights * keep / noise(int(record["key"]), ids)).argmax()]

    assert tokens.tolist() == [int(expected(record)) for record in records]


def test_beam_ties_go_to_the_first_rule_and_id_and_a_bad_row_spoils_its_group_alone():
    values, records = torch.zeros(3, 200), np.repeat(NEUTRAL_RECORD, 6)
    values[1, 150], values[2, 3] = 1, torch.nan
    records["row"], records["allowed"][5] = [0, 0, 0, 2, 1, 0], (0, 1)
    metadata = SamplingMetadata(records, np.array([9], np.int32))
    found = TorchLogits(values).best(metadata, np.array([2, 2, 1, 1]), np.array([201, 2, 2, 2]))
    assert found.tokens.tolist() == [*range(200), 0, *[NOT_FINITE] * 2, 150, 0, 9, NONE_LEFT]
    assert found.parents.tolist() == [0] * 200 + [1] + [0] * 6
