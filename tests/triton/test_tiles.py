from collections import Counter

import numpy as np
import pytest

from gpt3dist.ops.plan import PAGE_TOKENS
from gpt3dist.ops.reference.transfer import word_offsets
from gpt3dist.ops.triton.batch import lay_out, most_words, pad, padded, round_up
from gpt3dist.ops.triton.tiles import COUNT, END, ROW, START, TILE_ROWS, cut_tiles

from .plans import make_plan


def random_plan(rng):
    sequences, table, fresh = [], [], iter(range(10**6))
    for _ in range(rng.integers(1, 12)):
        first, rows = int(rng.integers(0, 130)), int(rng.choice([1, 1, 1, 1, 2, 4, 5, 150]))
        for _ in range(rng.choice([1, 1, 3, 70]) if rows == 1 else 1):
            table = table[: min(rng.choice([0, 2, 3, 9, 9, 9]), first // PAGE_TOKENS)]
            table += [next(fresh) for _ in range((first + rows) // PAGE_TOKENS + 1 - len(table))]
            sequences.append((first, rows, table))
    return make_plan(sequences)


@pytest.mark.parametrize("seed", range(40))
def test_every_row_reads_each_of_its_pages_once(seed):
    plan = random_plan(np.random.default_rng(seed))
    tiles, read = cut_tiles(plan), [Counter() for _ in range(plan.rows)]
    for first, count, table, start, end, _ in np.concatenate(tiles):
        assert 0 < count <= TILE_ROWS and start % PAGE_TOKENS == 0
        for row in range(first, first + count):
            keys = np.arange(start, min(end, plan.positions[row] + 1))
            read[row].update(zip(plan.pages[table + keys // PAGE_TOKENS], keys, strict=True))
    for row, (table, position) in enumerate(zip(plan.tables, plan.positions, strict=True)):
        keys = np.arange(position + 1)
        assert read[row] == Counter(zip(plan.pages[table + keys // PAGE_TOKENS], keys, strict=True))
    for first, count, *_, part in tiles.shared:
        assert list(tiles.decode[part : part + count, ROW]) == list(range(first, first + count))


def test_beams_share_their_own_prompt_and_not_just_a_common_preamble():
    prompts = [[0, 1, *range(10, 30)], [0, 1, *range(40, 60)]]
    beams = [(22 * 16 + 3, 1, [*prompts[i // 3], 100 + i]) for i in range(6)]
    tiles = cut_tiles(make_plan([*beams, (40, 1, [70, 71, 72])]))
    assert tiles.shared[:, [ROW, COUNT, END]].tolist() == [[0, 3, 352], [3, 3, 352]]
    assert tiles.decode[:, START].tolist() == [352] * 6 + [0]


def test_buckets_waste_little():
    for rows in range(1, 2049):
        assert rows <= round_up(rows) < rows + min(rows, max(32, rows / 4))


@pytest.mark.parametrize("seed", range(20))
def test_any_step_fits_its_bucket_and_the_static_buffer(seed):
    rng = np.random.default_rng(seed)
    lengths = rng.choice([1, 1, 3, 5, 64, 65, 130], rng.integers(1, 30))
    sequences = [
        (96, rows, [*range(6), *range(9 * i + 6, 9 * i + 15)]) for i, rows in enumerate(lengths)
    ]
    outputs = np.sort(rng.permutation(lengths.sum())[: rng.integers(0, 40)])
    step, exact = lay_out(make_plan(sequences, [998, 999] * len(lengths), outputs))
    bucket = padded(exact)
    wider = pad(step, bucket, spare_page=1000)
    assert list(map(len, wider[3:8])) == list(bucket[:5])
    for before, after in zip(step, wider, strict=True):
        assert np.array_equal(after[: len(before)], before)
    assert word_offsets(wider)[-1] <= most_words(bucket.rows, max(bucket[1:5]), 240)
