"""Sampling and beam selection by sorting."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gpt3dist.ops.selection import NONE_LEFT, NOT_FINITE, Candidates, Drawn, Rules

_LOW = 0xFFFFFFFF


def noise(key: int, ids: Tensor) -> Tensor:
    """Exponential noise from a hash of (key, id). Every back end uses this same function."""
    x = ids
    for word in (key & _LOW, key >> 32):
        x = (x + word) & _LOW
        x = ((x ^ (x >> 16)) * 0x7FEB352D) & _LOW
        x = ((x ^ (x >> 15)) * 0x846CA68B) & _LOW
        x = x ^ (x >> 16)
    return -torch.log1p(-(x.double() + 0.5) / 2**32)


class TorchLogits:
    def __init__(self, values: Tensor) -> None:
        self.values = values

    def sample(self, rules: Rules) -> Drawn:
        tokens = np.array([self._draw(rule, rules) for rule in rules.records], np.int32)
        return tokens, self.logprobs(rules.records["row"], tokens.clip(0))

    def best(self, rules: Rules, sizes: NDArray[np.int32], counts: NDArray[np.int32]) -> Candidates:
        groups = np.split(rules.records, np.cumsum(sizes)[:-1])
        found = [self._best(g, rules, int(n)) for g, n in zip(groups, counts, strict=True)]
        return Candidates(*(np.concatenate(field) for field in zip(*found, strict=True)))

    def logprobs(self, rows: NDArray[np.int32], tokens: NDArray[np.int32]) -> NDArray[np.float32]:
        values = self.values[rows.tolist()]
        picked = values.log_softmax(1)[range(len(rows)), tokens.tolist()]
        return picked.where(values.isfinite().all(1), torch.nan).cpu().numpy()

    def _draw(self, rule: np.void, rules: Rules) -> int:
        row = self.values[int(rule["row"])]
        if not row.isfinite().all():
            return NOT_FINITE
        row = _edit(row, rule, rules)
        if row.max() == -torch.inf:
            return NONE_LEFT
        if rule["temperature"] == 0:
            return int(row.argmax())
        values, ids = row.double().sort(descending=True, stable=True)
        weights = ((values - values[0]) / float(rule["temperature"])).exp()
        if 0 < rule["top_k"] < len(row):
            weights = weights * (values >= values[int(rule["top_k"]) - 1])
        keep = weights >= float(rule["min_p"])
        if rule["top_p"] < 1:
            keep[1:] &= weights.cumsum(0)[:-1] < float(rule["top_p"]) * weights.sum()
        return int(ids[(weights * keep / noise(int(rule["key"]), ids)).argmax()])

    def _best(self, group: NDArray[np.void], rules: Rules, count: int) -> Candidates:
        found = Candidates(
            np.zeros(count, np.int32),
            np.full(count, NONE_LEFT, np.int32),
            np.full(count, -np.inf, np.float32),
            np.full(count, -np.inf, np.float32),
        )
        values = self.values[group["row"].tolist()]
        if not values.isfinite().all():
            found.tokens[:] = NOT_FINITE
            return found
        logprobs = values.log_softmax(1)
        scores = torch.cat(
            [_edit(x, r, rules) + float(r["score"]) for x, r in zip(logprobs, group, strict=True)]
        )
        floor = scores.topk(min(count, len(scores))).values[-1]
        flat = torch.nonzero((scores >= floor) & (scores > -torch.inf))[:, 0]
        flat = flat[scores[flat].argsort(descending=True, stable=True)[:count]]
        width = values.shape[1]
        fields = (flat // width, flat % width, scores[flat], logprobs.flatten()[flat])
        for target, field in zip(found, fields, strict=True):
            target[: len(flat)] = field.cpu().numpy()
        return found


def _edit(row: Tensor, rule: np.void, rules: Rules) -> Tensor:
    seen, banned, allowed = (
        rules.ids[slice(*rule[field])].tolist() for field in ("seen", "banned", "allowed")
    )
    row, penalty = row.clone(), float(rule["penalty"])
    row[seen] = torch.where(row[seen] < 0, row[seen] * penalty, row[seen] / penalty)
    keep = np.full(len(row), not allowed)
    keep[allowed] = True
    keep[banned] = False
    if rule["mask"] >= 0:
        bits = np.unpackbits(rules.masks[rule["mask"]].view(np.uint8), bitorder="little")
        keep &= bits[: len(row)].astype(bool)
    return row.masked_fill(~torch.from_numpy(keep).to(row.device), -torch.inf)
