"""Logits processors for all rows at once: penalties, biases, allowed and banned ids, and masks."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gpt3dist.ops.reference.transfer import ramps, upload
from gpt3dist.ops.selection import SamplingMetadata

_RANGES = ("seen", "banned", "allowed")


def has_processors(metadata: SamplingMetadata) -> bool:
    if len(metadata.biases):
        return True
    records = metadata.records
    ranges = (records[field] for field in _RANGES)
    return bool((records["mask"] >= 0).any()) or any((r[:, 1] > r[:, 0]).any() for r in ranges)


def apply_processors(values: Tensor, metadata: SamplingMetadata) -> Tensor:
    """In place, on contiguous [records, vocabulary]. The host never waits for the device."""
    if not has_processors(metadata):
        return values
    records, vocabulary = metadata.records, values.shape[1]
    seen, banned, allowed = (_listed(records[field], metadata.ids) for field in _RANGES)
    masked = np.flatnonzero(records["mask"] >= 0)
    arrays = (
        *(*seen, records["penalty"][seen[0]], *banned, *allowed, np.unique(allowed[0])),
        *(masked, metadata.masks[records["mask"][masked]]),
    )
    *lists, limited, mask_rows, masks = upload(arrays, values.device)
    seen_rows, seen_ids, penalty, banned_rows, banned_ids, allowed_rows, allowed_ids = lists
    if len(seen_ids):  # a repeated id is given the same value twice
        x = values[seen_rows, seen_ids]
        values[seen_rows, seen_ids] = torch.where(x < 0, x * penalty, x / penalty)
    if len(biases := metadata.biases):
        rows, ids, amounts = upload(
            (biases["record"], biases["id"], biases["value"]), values.device
        )
        values[rows, ids] += amounts
    if len(allowed_ids):
        kept = values[allowed_rows, allowed_ids]
        values.index_fill_(0, limited.long(), -torch.inf)
        values[allowed_rows, allowed_ids] = kept
    if len(banned_ids):
        values.view(-1).index_fill_(0, banned_rows.long() * vocabulary + banned_ids, -torch.inf)
    if len(mask_rows):
        shifts = torch.arange(8, dtype=torch.uint8, device=values.device)
        bits = masks.view(torch.uint8).view(len(mask_rows), -1, 1) >> shifts & 1
        excluded = bits.flatten(1)[:, :vocabulary] == 0
        values[mask_rows] = values[mask_rows].masked_fill_(excluded, -torch.inf)
    return values


def _listed(ranges: np.ndarray, ids: NDArray[np.int32]) -> tuple[np.ndarray, np.ndarray]:
    """The record and the id of every entry of the records' [start, end) ranges."""
    counts = ranges[:, 1] - ranges[:, 0]
    owners = np.repeat(np.arange(len(ranges)), counts)
    return owners, ids[ranges[owners, 0] + ramps(counts)]
