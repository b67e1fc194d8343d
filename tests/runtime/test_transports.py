"""What carries rows and messages between ranks, with threads as the ranks."""

import os
import random
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import numpy as np
import psutil
import pytest
import torch
import torch.distributed as dist

from gpt3dist import EngineError
from gpt3dist.runtime.distributed import Channel, gloo_group
from gpt3dist.runtime.host import memory_file
from gpt3dist.runtime.process_groups import ActivationQueue, LocalFiles


def pair(make):
    store = dist.HashStore()
    with ThreadPoolExecutor(2) as pool:
        return list(pool.map(lambda rank: make(store, rank, 2), range(2)))


def test_a_gloo_group_listens_where_it_is_told_and_outlasts_its_timeout():
    """Both go through torch's private interface, which a new release may change."""
    timeout = timedelta(seconds=1)
    groups = pair(lambda *place: gloo_group(*place, "127.0.0.77", timeout))
    assert "127.0.0.77" in {socket.laddr.ip for socket in psutil.Process().net_connections()}
    values = torch.ones(1), torch.ones(1)
    waiting = groups[0].allreduce([values[0]])
    time.sleep(1.3)
    groups[1].allreduce([values[1]]).wait()
    waiting.wait()
    assert values == (2, 2)


def test_a_channel_carries_any_length_and_its_waits_can_be_ended():
    sender, receiver = pair(lambda *place: Channel(*place, "127.0.0.1"))
    messages = [random.Random(size).randbytes(size) for size in (0, 1, 1016, 1017, 100_000)]
    for message in messages:
        sender.send_bytes(message, 1)
    assert [receiver.receive_bytes(0) for _ in messages] == messages
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(receiver.receive_bytes, 0)
        time.sleep(0.05)
        receiver.abort()
        assert isinstance(waiting.exception(60), RuntimeError)


def test_activations_arrive_in_order_with_a_step_in_flight_for_each_stage():
    files = LocalFiles([], memory_file(), [os.eventfd(0, os.EFD_SEMAPHORE) for _ in range(2)], "")
    queues = [[ActivationQueue(files, rank, 3) for _ in range(2)] for rank in range(2)]
    choose, in_flight = np.random.default_rng(0), [[], []]
    for rank in choose.integers(2, size=300):
        (sender, receiver), sent = queues[rank], in_flight[rank]
        if len(sent) < 3 and (not sent or choose.random() < 0.6):
            sent.append(choose.random((choose.integers(40), 9), np.float32)[:, :5])
            sender.send(sent[-1])
        else:
            rows = np.zeros((len(sent[0]), 7), np.float32)[:, :5]
            receiver.receive(rows)
            assert np.array_equal(rows, sent.pop(0))
    for sent in in_flight[0]:
        queues[0][1].receive(sent)
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(queues[0][1].receive, rows)
        time.sleep(0.05)
        queues[0][1].abort()
        assert isinstance(waiting.exception(60), EngineError)
    with pytest.raises(EngineError):
        queues[0][1].receive(rows)
    for descriptor in (files.activations, *files.semaphores):
        os.close(descriptor)
