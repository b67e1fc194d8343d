"""Cutting a step's attention into tiles: adjacent rows that read one range of one page table.

The result depends on the plan alone, so every rank pads a step and captures it alike.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpt3dist.ops.plan import PAGE_TOKENS, Plan
from gpt3dist.ops.reference.transfer import ramps

# The columns of a tile. Its keys are [START, END); PART is its first row's index in `decode`.
ROW, COUNT, TABLE, START, END, PART = range(6)
FIELDS = 6

TILE_ROWS = 64
_DECODE_ROWS = 4  # a sequence with no more rows than this is decoded, row by row
_SHARED_PAGES = 2  # a shorter common prefix is not worth a launch

Ints = NDArray[np.integer]


class Tiles(NamedTuple):
    """Each is [tiles, FIELDS]."""

    prefill: Ints  # runs of a sequence's rows, over all their keys
    decode: Ints  # single rows, over the keys that they do not share
    shared: Ints  # runs of those rows, over their common prefix


def cut_tiles(plan: Plan) -> Tiles:
    tables, ends = plan.tables, plan.positions + 1
    firsts, counts = _runs(tables[1:] == tables[:-1])
    long = counts > _DECODE_ROWS
    prefill = shared = _tiles(firsts[:0])
    if long.any():
        first, count = _cut(firsts[long], counts[long])
        prefill = _tiles(first, count, tables[first], 0, ends[first + count - 1], 0)
    rows = np.flatnonzero(np.repeat(~long, counts))
    decode = _tiles(rows, 1, tables[rows], 0, ends[rows], np.arange(len(rows)))
    common = _common_pages(plan, rows) if len(rows) > 1 else rows[:0]
    if common.any():
        # Beams of two prompts may share a short preamble; joining them would lose the prompts.
        around = np.pad(common, 1)
        linked = (common > 0) & (2 * common >= np.maximum(around[:-2], around[2:]))
        firsts, counts = _runs(linked)
        pages = np.append(np.where(linked, common, common.max()), common.max())
        lengths = np.where(counts > 1, np.minimum.reduceat(pages, firsts), 0) * PAGE_TOKENS
        decode[:, START] = np.repeat(lengths, counts)
        part, count = _cut(firsts[counts > 1], counts[counts > 1])
        shared = _tiles(rows[part], count, decode[part, TABLE], 0, decode[part, START], part)
    return Tiles(prefill, decode, shared)


def _common_pages(plan: Plan, rows: Ints) -> Ints:
    """The full pages that each row shares with the next, or 0 if they are too few."""
    tables, pages, full = plan.tables[rows], plan.pages, plan.positions[rows] // PAGE_TOKENS
    alike = (pages[tables[:-1]] == pages[tables[1:]]) & (rows[1:] == rows[:-1] + 1)
    common = np.minimum(full[:-1], full[1:]) * alike
    if len(pairs := np.flatnonzero(common)):
        index = np.minimum(np.arange(common.max() + 1), common[pairs, None])
        differ = pages[tables[pairs, None] + index] != pages[tables[pairs + 1, None] + index]
        common[pairs] = (differ | (index == common[pairs, None])).argmax(1)
    return common * (common >= _SHARED_PAGES)


def _runs(linked: NDArray[np.bool_]) -> tuple[Ints, Ints]:
    """Starts and lengths of the runs in which `linked[i]` joins item i to item i + 1."""
    edges = np.flatnonzero(np.concatenate(([True], ~linked, [True])))
    return edges[:-1], edges[1:] - edges[:-1]


def _cut(firsts: Ints, counts: Ints) -> tuple[Ints, Ints]:
    """The same runs in pieces of at most TILE_ROWS."""
    pieces = -(-counts // TILE_ROWS)
    done = ramps(pieces) * TILE_ROWS
    return np.repeat(firsts, pieces) + done, np.minimum(np.repeat(counts, pieces) - done, TILE_ROWS)


def _tiles(rows: Ints, *others: Ints | int) -> Ints:
    tiles = np.empty((len(rows), FIELDS), np.int32)
    for field, values in enumerate((rows, *others)):
        tiles[:, field] = values
    return tiles
