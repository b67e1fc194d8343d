"""The latency of one tensor-parallel sum: through shared memory, and over loopback gloo."""

import os
import statistics
import tempfile
import timeit
from collections.abc import Callable

import click
import torch
import torch.distributed as dist

from gpt3dist.ops.interface import KVShape, PlanLimits
from gpt3dist.ops.native.backend import KVMemory, NativeBackend
from gpt3dist.ops.native.library import ThreadPool
from gpt3dist.ops.native.shared import SharedGroup
from gpt3dist.ops.plan import Plan
from gpt3dist.ops.weight import Weight
from gpt3dist.parallel.group import DistributedGroup
from gpt3dist.runtime.distributed import Channel
from gpt3dist.runtime.host import memory_file, usable_cores

SHAPES = (1, 768), (1, 4096), (8, 4096), (64, 4096), (512, 4096)  # rows and hidden size
SUMS = 24  # in one step, as in a model of 12 layers
INPUTS = 16


def shared_step(group: SharedGroup, rows: int, width: int) -> Callable[[], object]:
    """The engine's own REDUCE op, after the smallest product that writes its fp64 terms."""
    ops = NativeBackend(pool=ThreadPool(1))
    table = ops.table(Weight("float", torch.ones(1, INPUTS)), head=False)
    matrix = ops.matrix([Weight("float", torch.ones(width, INPUTS))], chunk=INPUTS)

    def forward(batch: KVMemory) -> None:
        for _ in range(SUMS):
            term = ops.partial_linear(ops.embedding(batch, table, 0), matrix)
            ops.reduce(term, group).floats()

    program = ops.compile(forward, ops.kv_memory(KVShape(1, 1, 16), 1), PlanLimits(rows, rows, 1))
    zeros = [0] * rows
    plan = Plan.build(zeros, zeros, zeros, [], [0])
    return lambda: program.run(plan)


def gloo_step(group: DistributedGroup, rows: int, width: int) -> Callable[[], object]:
    terms = torch.zeros(rows, width, dtype=torch.float64)
    return lambda: [group.all_reduce(terms) for _ in range(SUMS)]


def microseconds(step: Callable[[], object], steps: int) -> float:
    """For one sum, in the median step."""
    step()
    return statistics.median(timeit.repeat(step, number=1, repeat=steps)) / SUMS * 1e6


def measure(rank: int, ranks: int, steps: int, memory: str, folder: str) -> None:
    torch.set_num_threads(1)
    shared = SharedGroup(os.open(memory, os.O_RDWR), rank, ranks, ranks <= usable_cores())
    wire = Channel(dist.FileStore(f"{folder}/store", -1), rank, ranks, "127.0.0.1")
    for rows, width in SHAPES:
        count = max(3, steps // rows)
        ours = microseconds(shared_step(shared, rows, width), count)
        theirs = microseconds(gloo_step(DistributedGroup(wire.group), rows, width), count)
        if rank == 0:
            size = f"{rows} x {width} | {8 * rows * width // 1024:,}"
            print(f"| {size} | {ours:,.1f} | {theirs:,.1f} | {theirs / ours:.1f} |", flush=True)
    shared.barrier()


@click.command(help=__doc__)
@click.option("--ranks", type=click.IntRange(2), default=2, show_default=True)
@click.option("--steps", type=click.IntRange(1), default=100, help="Timed steps for one row.")
def main(ranks: int, steps: int) -> None:
    print("| Rows x hidden | KiB | Shared memory (us) | gloo (us) | Ratio |")
    print("|---|--:|--:|--:|--:|", flush=True)
    memory = f"/proc/{os.getpid()}/fd/{memory_file()}"
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(measure, (ranks, steps, memory, folder), ranks)


if __name__ == "__main__":
    main()
