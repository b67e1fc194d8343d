from collections import Counter

import numpy as np
import pytest

from gpt3dist.ops.plan import PAGE_TOKENS
from gpt3dist.ops.triton.batch import lay_out, most_words, pad
from gpt3dist.ops.triton.program import bucket
from gpt3dist.ops.triton.tiles import COUNT, END, ROW, START, TILE_ROWS, cut_tiles
from gpt3dist.ops.triton.transfer import word_offsets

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
    for rows in range(1, 1025):
        assert rows <= bucket(rows) < rows + min(rows, 32)


@pytest.mark.parametrize("rows", [1, 3, 64])
def test_the_longest_decode_step_fits_the_static_buffer(rows):
    beams = [(99, 1, [*range(6), 10 + i]) for i in range(rows)]
    step = lay_out(make_plan(beams, copies=[7, 8] * rows))
    padded = pad(step, bucket(rows), bucket(rows), spare_page=99)
    assert word_offsets(padded)[-1] <= most_words(bucket(rows), 100)
