import dataclasses
import gc
import threading

import numpy as np
import pytest
import torch

from gpt3dist.model.layout import Shard
from gpt3dist.ops.interface import SingleRank
from gpt3dist.ops.plan import placeholder
from gpt3dist.ops.selection import NEUTRAL_RECORD, SamplingMetadata, Survivors
from gpt3dist.ops.triton import TritonBackend
from gpt3dist.parallel.group import DistributedGroup

from ..triton.kernels.models import LLAMA, build
from ..triton.kernels.twins import BF16, DEVICE, F32, INTERPRETED, assert_close, quiet
from ..triton.plans import make_plan

pytestmark = quiet
needs_cuda = pytest.mark.skipif(DEVICE != "cuda", reason="needs a GPU")
SHARD = Shard(dataclasses.replace(LLAMA, num_layers=2, hidden_size=64, head_size=32))
WIDTH = 3 if INTERPRETED else 33  # beyond the small-batch kernel, so cuBLAS is captured too


class Uncapturable(SingleRank):
    capturable = False


def plans():
    """A prompt, then beams that drop out and come back to buckets used before."""
    for length in (40, 35):
        yield make_plan([(0, length, [0, 1, 2])], seed=length)
    for position, width in enumerate([WIDTH, WIDTH, 3, 3, 1, 1], 35):
        forks = [page for i in range(1, width) for page in (2, 2 + i)]
        yield make_plan([(position, 1, [0, 1, 2 + i]) for i in range(width)], forks, seed=position)


def assert_graphs_match_eager(dtype, quantize, group):
    graphed, _ = build(TritonBackend(dtype, quantize, DEVICE), SHARD, group)
    eager, _ = build(TritonBackend(dtype, quantize, DEVICE), SHARD, Uncapturable())
    # Queued back to back: a plan must not overwrite the inputs of a step that has yet to run.
    results = [graphed.run(plan).values.clone() for plan in plans()]
    for plan, logits in zip(plans(), results, strict=True):
        assert_close(logits, eager.run(plan).values.cpu(), dtype)
    assert graphed.graphs and not eager.graphs


@pytest.mark.parametrize(("dtype", "quantize"), [(F32, None), (BF16, None), (BF16, "int8")])
def test_graphs_match_eager_steps(dtype, quantize):
    assert_graphs_match_eager(dtype, quantize, SingleRank())


@needs_cuda
def test_nccl_collectives_are_captured():
    class Summing(DistributedGroup):  # a lone rank would otherwise never call all_reduce
        def all_gather(self, tensor, sizes, dim):
            self.all_reduce(tensor)
            return super().all_gather(tensor, sizes, dim)

    nccl = torch.distributed.ProcessGroupNCCL(torch.distributed.HashStore(), 0, 1)
    assert_graphs_match_eager(F32, None, Summing(nccl))
    gc.collect()  # NCCL waits for the graphs that use it to be destroyed
    torch.cuda.synchronize()
    nccl.abort()


@needs_cuda
def test_another_thread_may_draw_random_numbers_during_a_capture():
    sampled = []

    class Drawing(SingleRank):
        def all_gather(self, tensor, sizes, dim):
            thread = threading.Thread(target=lambda: sampled.append(torch.rand(4, device=DEVICE)))
            thread.start()
            thread.join()
            return tensor

    program, _ = build(TritonBackend(F32, None, DEVICE), SHARD, Drawing())
    torch.manual_seed(0)
    for _ in range(2):
        program.run(make_plan([(0, 1, [0])]))
    torch.manual_seed(0)
    assert program.graphs
    assert [x.tolist() for x in sampled] == [
        torch.rand(4, device=DEVICE).tolist() for _ in range(2)
    ]


@needs_cuda
def test_neither_a_step_nor_a_capture_waits_for_the_device():
    program, _ = build(TritonBackend(BF16, None, DEVICE), SHARD)
    program.run(next(plans()))
    torch.cuda.set_sync_debug_mode("error")
    try:
        logits = [program.run(plan) for plan in plans()]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert logits[-1].values.isfinite().all()


@needs_cuda
@pytest.mark.parametrize("beam", [False, True])
def test_a_step_is_queued_behind_a_choice_without_waiting(beam):
    program, _ = build(TritonBackend(F32, None, DEVICE), SHARD)
    prompt, decoded = make_plan([(0, 35, [0, 1, 2])]), make_plan([(35, 1, [0, 1, 2])])
    metadata, one = SamplingMetadata(np.repeat(NEUTRAL_RECORD, 1)), np.ones(1, np.int32)
    decoded.tokens[:] = program.run(prompt).sample(metadata)[0]
    expected, token = program.run(decoded).values.clone(), int(decoded.tokens[0])
    decoded.tokens[:] = placeholder(0)
    torch.cuda.set_sync_debug_mode("error")
    try:
        logits, survivors = program.run(prompt), Survivors(0, 1, one[:0], one[None])
        wait = (
            logits.queue_best(metadata, one, one, [survivors])
            if beam
            else logits.queue_sample(metadata)
        )
        found = program.run(decoded)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert (wait().tokens if beam else wait()[0]).tolist() == [token]
    assert_close(found.values, expected.cpu(), F32)
