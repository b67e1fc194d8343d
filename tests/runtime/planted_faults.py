"""Faults for the Triton self-test to find. Run as a script, it prints the verdict on each."""

import contextlib
import ctypes
import json
import os
import sys
import time
from unittest import mock

import numpy as np
import torch
from quick_interpreter import speed_up

from gpt3dist.model.config import GPT3Config
from gpt3dist.model.layout import Shard
from gpt3dist.model.rope import RopeConfig
from gpt3dist.ops.plan import Plan
from gpt3dist.ops.reference.packed import PackedMatrix
from gpt3dist.runtime.self_test import child
from gpt3dist.runtime.settings import Settings

CONFIG = GPT3Config(
    vocab_size=250,
    hidden_size=32,
    ffn_hidden_size=32,
    num_layers=1,
    num_attention_heads=1,
    num_kv_heads=1,
    head_size=16,
    max_positions=512,
    rope=RopeConfig(dims=16),
)


class Faulty:
    """Stands between the self-test and a Program or its Logits, and spoils what passes."""

    def __init__(self, real, fault):
        self.real, self.fault, self.last = real, fault, None

    def __getattr__(self, name):
        return getattr(self.real, name)

    def run(self, plan):
        plan = Plan(plan.data.copy())
        if self.fault == "stale graph input" and plan.rows == 1:
            self.last = plan = self.last or plan
        if self.fault == "lost page copy":
            plan.copies[:, 1] = 0
        if self.fault == "unfilled placeholder" and plan.placeholders:
            plan.tokens[:] = 0
        if self.fault == "ignored adapter":
            plan.adapters[:] = 0
        logits = self.real.run(plan)
        if self.fault == "one wrong logit":
            logits.values[0, 7] += 1
        if self.fault == "nan":
            logits.values[0, 7] = torch.nan
        return Faulty(logits, self.fault)

    def queue_sample(self, metadata):
        records = metadata.records.copy()
        if self.fault == "wrong noise":
            records["key"] += np.uint64(1)
        if self.fault == "ignored mask":
            records["mask"] = -1
        return self.real.queue_sample(metadata._replace(records=records))

    def queue_best(self, metadata, *arguments):
        records = metadata.records.copy()
        if self.fault == "ignored beam scores":
            records["score"] = 0
        return self.real.queue_best(metadata._replace(records=records), *arguments)


@contextlib.contextmanager
def planted(fault):
    from gpt3dist.ops.triton import TritonBackend

    def compile(self, *arguments, real=TritonBackend.compile):
        if fault == "crash":
            ctypes.string_at(0)
        if fault == "hang":
            time.sleep(600)
        if fault == "out of memory":
            raise torch.OutOfMemoryError("CUDA out of memory")
        if fault == "illegal access":
            raise RuntimeError("CUDA error: an illegal memory access was encountered")
        return Faulty(real(self, *arguments), fault)

    def partial_linear(self, x, matrix, real=TritonBackend.partial_linear):
        wrong = fault == "wrong scales" and isinstance(matrix, PackedMatrix)
        return real(self, x, matrix) * (1.1 if wrong else 1)

    with mock.patch.multiple(TritonBackend, compile=compile, partial_linear=partial_linear):
        yield


def main(**arguments):
    """The self-test's child process, with the fault that $FAULT names."""
    speed_up()
    with planted(os.environ["FAULT"]):
        child.main(**arguments)


def plant_in_children(patch, fault):
    """Returns a list that grows by one for each child that the self-test starts."""
    from gpt3dist.runtime import processes, self_test

    def spawn(module, descriptors, **arguments):
        children.append(processes.spawn("runtime.planted_faults", descriptors, **arguments))
        return children[-1]

    children = []
    patch.setenv("FAULT", fault)
    patch.setattr(self_test, "spawn", spawn)
    return children


if __name__ == "__main__":
    speed_up()
    verdicts, case = (
        {},
        (Settings(backend="triton", dtype="float32", quantize="q4_k"), Shard(CONFIG)),
    )
    for fault in sys.argv[1:]:
        with planted(fault), mock.patch.object(child, "LONGEST_PROMPT", 35):
            verdicts[fault] = child.judge(*case, "cpu")
    print(json.dumps(verdicts))
