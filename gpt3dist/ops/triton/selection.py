"""Sampling and beam selection on the GPU. Each call ends with one small copy to the host."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gpt3dist.ops.reference.processors import apply_processors, has_processors
from gpt3dist.ops.reference.transfer import upload
from gpt3dist.ops.selection import Candidates, Drawn, Heirs, Rules
from gpt3dist.ops.triton.beams import find_candidates
from gpt3dist.ops.triton.placeholders import find_survivors
from gpt3dist.ops.triton.sample import sample
from gpt3dist.ops.triton.summary import ROW, RULE_WORDS, Summary, logprobs, summarize
from gpt3dist.ops.triton.transfer import download


class TritonLogits:
    def __init__(self, summary: Summary, rows: int, relayed: list[Tensor]) -> None:
        """Rows after the first `rows` are padding. The words that calls relay go to `relayed`."""
        self._summary, self._rows, self._relayed = summary, rows, relayed

    @property
    def values(self) -> Tensor:
        return self._summary.logits[: self._rows]

    def sample(self, rules: Rules) -> Drawn:
        if not len(rules.records):
            return np.zeros(0, np.int32), np.zeros(0, np.float32)
        return self.queue_sample(rules)()

    def queue_sample(self, rules: Rules) -> Callable[[], Drawn]:
        logits, random = self._summary.logits, rules.records["temperature"] > 0
        top_k = rules.records["top_k"]
        most_k = int(top_k.max(initial=0, where=random & (top_k < logits.shape[1])))
        with torch.cuda.device_of(logits):
            (words,) = upload([_words(rules)], logits.device)
            processed = self._processed(rules, words, normalized=False)
            drawn = sample(self._summary, processed, words, most_k, greedy=not random.any())
            arrive = download(drawn)
        self._relayed.append(drawn[0])

        def wait() -> Drawn:
            tokens, bits = arrive()
            return tokens, bits.view(np.float32)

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
        """Searches with equally many beams share their launches."""
        logits = self._summary.logits
        searches = np.stack([sizes.cumsum() - sizes, counts.cumsum() - counts, counts], 1)
        alike = {size: searches[sizes == size] for size in set(sizes.tolist())}
        with torch.cuda.device_of(logits):
            words, *lists = upload([_words(rules), *alike.values()], logits.device)
            processed = self._processed(rules, words, normalized=True)
            fields = words.new_empty(4, int(counts.sum()))
            for (size, rows), listed in zip(alike.items(), lists, strict=True):
                if count := int(rows[:, 2].max()):
                    find_candidates(self._summary, processed, words, listed, size, count, fields)
            arrive = download(fields)
            if heirs:
                self._relayed.append(find_survivors(fields, searches[:, 1:], heirs))

        def wait() -> Candidates:
            found = arrive()
            return Candidates(found[0], found[1], *found[2:].view(np.float32))

        return wait

    def logprobs(self, rows: NDArray[np.int32], tokens: NDArray[np.int32]) -> NDArray[np.float32]:
        if not len(rows):
            return np.zeros(0, np.float32)
        logits = self._summary.logits
        with torch.cuda.device_of(logits):
            return download(logprobs(self._summary, *upload((rows, tokens), logits.device)))()

    def _processed(self, rules: Rules, words: Tensor, normalized: bool) -> Summary | None:
        """One row a rule after its logits processors, or None if no rule has any."""
        if not has_processors(rules):
            return None
        values = self._summary.logits[words[ROW.value :: RULE_WORDS.value]]
        return summarize(apply_processors(values.log_softmax(1) if normalized else values, rules))


def _words(rules: Rules) -> NDArray[np.int32]:
    return np.ascontiguousarray(rules.records).view(np.int32)
