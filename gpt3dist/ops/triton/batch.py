"""A step's integers, laid out for the kernels."""

from collections.abc import Sequence
from typing import Generic, NamedTuple, TypeVar

import numpy as np
from torch import Tensor

from gpt3dist.ops.plan import PAGE_TOKENS, Plan, pages_for
from gpt3dist.ops.triton.tiles import COUNT, FIELDS, PART, ROW, cut_tiles

Array = TypeVar("Array", np.ndarray, Tensor)


class Step(NamedTuple, Generic[Array]):
    """The arrays of a padded step keep their sizes, and so their addresses, up to `pages`."""

    tokens: Array
    positions: Array
    row_pages: Array  # where each row's key and value go
    outputs: Array
    prefill: Array  # these three are tiles
    decode: Array
    shared: Array
    pages: Array
    copies: Array


class DeviceBatch:
    def __init__(self, arrays: Sequence[Tensor], kv_memory: Tensor) -> None:
        self.step, self.kv_memory = Step(*arrays), kv_memory
        self.tokens, self.positions, self.row_pages, self.outputs = self.step[:4]


def lay_out(plan: Plan) -> Step[np.ndarray]:
    positions, pages = plan.positions, plan.pages
    row_pages = pages[plan.tables + positions // PAGE_TOKENS]
    prefill, decode, shared = cut_tiles(plan)
    return Step(
        plan.tokens, positions, row_pages, plan.outputs, prefill, decode, shared, pages, plan.copies
    )


def pad(step: Step[np.ndarray], rows: int, shared: int, spare_page: int) -> Step[np.ndarray]:
    """A decode step with `rows` rows, all of them outputs, and `shared` shared tiles.

    A padding row is token 0 at position 0. It writes to the spare page and attends to nothing.
    """
    if rows > len(step.tokens):
        decode = _extend(step.decode, rows, 0)
        decode[:, ROW] = decode[:, PART] = np.arange(rows)
        decode[:, COUNT] = 1
        step = step._replace(
            tokens=_extend(step.tokens, rows, 0),
            positions=_extend(step.positions, rows, 0),
            row_pages=_extend(step.row_pages, rows, spare_page),
            outputs=np.arange(rows),
            decode=decode,
        )
    return step._replace(shared=_extend(step.shared, shared, 0))


def most_words(rows: int, positions: int) -> int:
    """A bound on the size of a padded step that holds one page table and one copy a row."""
    return rows * (6 + 2 * FIELDS + pages_for(positions)) + 4 * len(Step._fields)


def _extend(array: np.ndarray, length: int, value: int) -> np.ndarray:
    extended = np.full((length, *array.shape[1:]), value, np.int32)
    extended[: len(array)] = array
    return extended
