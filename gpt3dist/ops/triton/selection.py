"""Sampling and beam selection on the device. Each call ends with one small copy to the host."""

from collections.abc import Callable, Sequence
from functools import cached_property, partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gpt3dist.ops.selection import NONE_LEFT, NOT_FINITE, Candidates, Drawn, Heirs, Rules
from gpt3dist.ops.triton.draw import BLOCK_IDS, Summary, draw, summarize
from gpt3dist.ops.triton.edits import apply_edits, has_edits
from gpt3dist.ops.triton.relay import find_heirs
from gpt3dist.ops.triton.tiles import ramps
from gpt3dist.ops.triton.transfer import download, upload


class TritonLogits:
    def __init__(self, values: Tensor, relayed: list[Tensor] | None = None) -> None:
        """The words that calls relay are added to `relayed`."""
        self.values, self._relayed = values.contiguous(), [] if relayed is None else relayed

    def sample(self, rules: Rules) -> Drawn:
        if not len(rules.records):
            return np.zeros(0, np.int32), np.zeros(0, np.float32)
        return self.queue_sample(rules)()

    def queue_sample(self, rules: Rules) -> Callable[[], Drawn]:
        records, values = rules.records, self.values
        filters = (records["temperature"] > 0) & (records["top_k"] < values.shape[1])
        top_k = records["top_k"] * filters
        keys = np.ascontiguousarray(records["key"]).view(np.int32)
        settings = (records[field] for field in ("temperature", "top_p", "min_p"))
        with torch.cuda.device_of(values):
            rows, own, ks, words, temperatures, top_ps, min_ps = upload(
                (records["row"], np.arange(len(records)), top_k, keys, *settings), values.device
            )
            at, maxima, floors = rows, self._summary.maxima, None
            if has_edits(rules):
                values = apply_edits(values[rows], rules)
                at, maxima = own, summarize(values).maxima
            if top_k.any():
                largest = values.topk(int(top_k.max())).values
                floors = largest[at, (ks - 1).clamp_min(0)].masked_fill_(ks == 0, -torch.inf)
            drawn = draw(values, maxima, at, words, temperatures, floors, top_ps, min_ps)
            picked = self._logprobs(self.values[rows, drawn.clamp_min(0)], rows)
            arrive = download(torch.stack([drawn, picked.view(torch.int32)]))
        self._relayed.append(drawn)

        def wait() -> Drawn:
            tokens, bits = arrive()
            logprobs = bits.view(np.float32)
            tokens[np.isnan(logprobs)] = NOT_FINITE
            return tokens, logprobs

        return wait

    def best(self, rules: Rules, sizes: NDArray[np.int32], counts: NDArray[np.int32]) -> Candidates:
        if not counts.any():
            return Candidates(*np.zeros((2, 0), np.int32), *np.zeros((2, 0), np.float32))
        return self.queue_best(rules, sizes, counts)()

    def queue_best(
        self,
        rules: Rules,
        sizes: NDArray[np.int32],
        counts: NDArray[np.int32],
        heirs: Sequence[Heirs] = (),
    ) -> Callable[[], Candidates]:
        with torch.cuda.device_of(self.values):
            fields, spans = self._search(rules, sizes, counts)
            arrive = download(fields)
            if heirs:
                self._relayed.append(find_heirs(fields, spans, heirs))
        return partial(_candidates, arrive, spans, counts)

    def logprobs(self, rows: NDArray[np.int32], tokens: NDArray[np.int32]) -> NDArray[np.float32]:
        if not len(rows):
            return np.zeros(0, np.float32)
        with torch.cuda.device_of(self.values):
            at, ids = upload((rows, tokens), self.values.device)
            return self._logprobs(self.values[at, ids], at).cpu().numpy()

    @cached_property
    def _summary(self) -> Summary:
        return summarize(self.values)

    @cached_property
    def _normalizer(self) -> tuple[Tensor, Tensor]:
        """Each row's maximum and log(sum(exp(logit - maximum))), which is NaN if not finite."""
        maxima, sums = self._summary
        peak = maxima.amax(1)
        return peak, (sums * (maxima - peak[:, None]).exp()).sum(1).log()

    def _logprobs(self, logits: Tensor, rows: Tensor) -> Tensor:
        peak, log_sum = self._normalizer
        return logits - peak[rows] - log_sum[rows]

    def _search(
        self, rules: Rules, sizes: NDArray[np.int32], counts: NDArray[np.int32]
    ) -> tuple[Tensor, np.ndarray]:
        """The fields of Candidates as int32 [4, n], and each group's first and end column.

        A group's best `count` candidates lie in the `count` blocks with the best maxima, so only
        those blocks are read again. Groups of one size are searched together.
        """
        records, (_, vocabulary) = rules.records, self.values.shape
        firsts = np.cumsum(sizes) - sizes
        classes = [np.flatnonzero(sizes == size) for size in np.unique(sizes)]
        members = [np.repeat(firsts[c], sizes[c]) + ramps(sizes[c]) for c in classes]
        rows, sums, *class_rules = upload(
            (records["row"], records["score"], *members), self.values.device
        )
        edited = None
        if has_edits(rules):
            edited = apply_edits(self._logprobs(self.values[rows], rows[:, None]), rules)
            maxima = summarize(edited).maxima
        else:
            maxima = self._logprobs(self._summary.maxima[rows], rows[:, None])
        maxima, blocks = maxima + sums[:, None], maxima.shape[1]
        lanes = torch.arange(BLOCK_IDS, device=rows.device)
        fields, spans, done = [], np.empty((len(sizes), 2), np.int32), 0
        for groups, flat_rules in zip(classes, class_rules, strict=True):
            own, count = flat_rules.view(len(groups), -1), int(counts[groups].max())
            block = _largest(maxima[own].flatten(1), count).sort().values[..., None]
            member = (block // blocks).expand(-1, -1, BLOCK_IDS).flatten(1)
            ids = (block % blocks * BLOCK_IDS + lanes).flatten(1)
            rule, token = own.gather(1, member), ids.clamp_max(vocabulary - 1)
            row = rows[rule]
            logprobs = self._logprobs(self.values[row, token], row)
            scores = (logprobs if edited is None else edited[rule, token]) + sums[rule]
            scores.masked_fill_(ids >= vocabulary, -torch.inf)
            token.masked_fill_(self._normalizer[1][rows[own]].isnan().any(1, True), NOT_FINITE)
            order = _largest(scores, count)
            columns = [
                member.int(),
                token.int(),
                *(x.view(torch.int32) for x in (scores, logprobs)),
            ]
            fields.append(torch.stack(columns).gather(2, order.expand(4, -1, -1)).flatten(1))
            spans[groups, 0] = done + np.arange(len(groups)) * order.shape[1]
            spans[groups, 1] = spans[groups, 0] + np.minimum(counts[groups], order.shape[1])
            done += order.numel()
        return torch.cat(fields, 1), spans


def _candidates(
    arrive: Callable[[], np.ndarray], spans: np.ndarray, counts: NDArray[np.int32]
) -> Candidates:
    """What `_search` found, with each group filled up to its count."""
    packed = np.zeros((4, counts.sum()), np.int32)
    found = Candidates(packed[0], packed[1], *packed[2:].view(np.float32))
    found.scores[:] = -np.inf
    lengths = spans[:, 1] - spans[:, 0]
    ranks, starts = ramps(lengths), np.cumsum(counts) - counts
    sources, targets = (np.repeat(firsts, lengths) + ranks for firsts in (spans[:, 0], starts))
    packed[:, targets] = arrive()[:, sources]
    broken = np.zeros(len(counts), bool)
    owners = np.repeat(np.arange(len(counts)), counts)
    broken[owners[found.tokens == NOT_FINITE]] = True
    empty = (found.scores == -np.inf) | broken[owners]
    found.tokens[empty] = np.where(broken[owners[empty]], NOT_FINITE, NONE_LEFT)
    found.rules[empty], found.scores[empty], found.logprobs[empty] = 0, -np.inf, -np.inf
    return found


def _largest(scores: Tensor, count: int) -> Tensor:
    """Indices of each row's best scores, best first. topk alone breaks ties in any order."""
    bits = (scores + 0.0).view(torch.int32)  # the sum turns -0 into 0
    ordered = bits ^ (bits >> 31 & 0x7FFFFFFF)  # integers in the order of the floats
    keys = ordered.long() * 2**32 - torch.arange(scores.shape[1], device=scores.device)
    return keys.topk(min(count, scores.shape[1])).indices
