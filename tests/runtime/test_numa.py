import os

import pytest

from gpt3dist import Generator
from gpt3dist.runtime import placement, worker
from gpt3dist.runtime.host import numa_nodes
from gpt3dist.runtime.placement import choose_cpus
from gpt3dist.runtime.settings import RankInfo


def test_nodes_without_usable_cpus_are_left_out(tmp_path):
    for node, cpus in {0: [0, 2], 1: [], 2: [1, 3], 3: [6], 10: [4, 5]}.items():
        for entry in ("cpulist", "cpumap", *(f"cpu{cpu}" for cpu in cpus)):
            (tmp_path / f"node{node}" / entry).mkdir(parents=True)
    assert numa_nodes({0, 1, 2, 3, 4}, tmp_path) == [{0, 2}, {1, 3}, {4}]
    assert numa_nodes({0}, tmp_path / "absent") == []


@pytest.mark.parametrize(
    ("nodes", "ranks", "threads", "expected"),
    [
        (2, 2, 4, [[0], [1]]),
        (2, 4, 2, [[0], [0], [1], [1]]),
        (4, 2, 8, [[0, 1], [2, 3]]),
        (2, 3, 1, None),  # one node would have twice the work
        (2, 2, 5, None),
        (2, 1, 8, None),
        (1, 2, 2, None),
    ],
)
def test_the_choice_of_node(nodes, ranks, threads, expected):
    cpus = [set(range(4 * node, 4 * node + 4)) for node in range(nodes)]
    chosen = [choose_cpus(cpus, RankInfo(tuple(range(ranks)), n), threads) for n in range(ranks)]
    wanted = [set().union(*(cpus[node] for node in share)) for share in expected or ()]
    assert chosen == (wanted or [None] * ranks)


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two CPUs")
def test_rank_0_pins_the_engines_threads_and_not_the_callers(monkeypatch):
    allowed, rank, seen = os.sched_getaffinity(0), worker.ModelRunner, []

    def note(*_):
        seen.append(os.sched_getaffinity(0))

    monkeypatch.setattr(placement, "cpus_of", lambda *_: {min(allowed)})
    monkeypatch.setattr(worker, "ModelRunner", lambda *arguments: note() or rank(*arguments))
    with Generator("random:tiny", device="cpu", threads=2) as generator:
        generator.submit("a", on_chunk=note, max_new_tokens=1)[0].result()
        assert os.sched_getaffinity(0) == allowed
    assert seen == [{min(allowed)}] * 2
