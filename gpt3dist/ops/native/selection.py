"""Choosing tokens with the vector kernels."""

from ctypes import byref, create_string_buffer

import numpy as np
from numpy.typing import NDArray

from gpt3dist.ops.native import abi
from gpt3dist.ops.native.library import ThreadPool, check, library
from gpt3dist.ops.native.tape import Slot
from gpt3dist.ops.selection import Candidates, Samples, SamplingMetadata


class NativeLogits:
    def __init__(self, pool: ThreadPool, slot: Slot) -> None:
        self.rows, self.draft = 0, False  # of the latest step
        self.slot = slot
        self._pool, self._buffer, self._library = pool, byref(slot.buffer()), library()

    def sample(self, metadata: SamplingMetadata) -> Samples:
        out = create_string_buffer(len(metadata.records) * abi.CHOICE.itemsize)
        arguments = self._pool.handle, self._buffer, self.rows, self._metadata(metadata)
        check(self._library.g3_sample(*arguments, self.draft, out))
        choices = np.frombuffer(memoryview(out), abi.CHOICE)
        return choices["token"], choices["logprob"]

    def best(
        self, metadata: SamplingMetadata, sizes: NDArray[np.int32], counts: NDArray[np.int32]
    ) -> Candidates:
        out = create_string_buffer(sum(counts.tolist()) * abi.CHOICE.itemsize)
        arguments = self._pool.handle, self._buffer, self.rows, self._metadata(metadata)
        check(self._library.g3_best(*arguments, _ints(sizes), _ints(counts), len(sizes), out))
        choices = np.frombuffer(memoryview(out), abi.CHOICE)
        return Candidates(choices["parent"], choices["token"], choices["score"], choices["logprob"])

    def logprobs(self, rows: NDArray[np.int32], tokens: NDArray[np.int32]) -> NDArray[np.float32]:
        out = np.empty(len(rows), np.float32)
        arguments = self._pool.handle, self._buffer, self.rows, _ints(rows), _ints(tokens)
        check(self._library.g3_logprobs(*arguments, min(len(rows), len(tokens)), out.ctypes.data))
        return out

    def _metadata(self, metadata: SamplingMetadata) -> object:
        records, ids, masks, biases = metadata
        usable_masks = len(masks) if masks.shape[1] == -(-self.slot.width // 32) else 0
        data = records.tobytes(), _ints(ids), _ints(masks)
        counts = len(records), len(ids), usable_masks, len(biases)
        return byref(abi.SamplingMetadata(*data, *counts, biases.tobytes()))


def _ints(values: NDArray[np.integer]) -> bytes:
    return values.astype(np.int32, copy=False).tobytes()
