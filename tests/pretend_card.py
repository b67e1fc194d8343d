"""A pytest plugin that stands in for one CUDA card, under Triton's interpreter.

Tensors stay on the CPU, and those "on the card" are marked by their class. As with CUDA, mixing the
two kinds raises, new memory holds garbage, a copy to pinned memory lands only when it is waited
for, nothing may wait during a capture, and a graph replays operations without the Python around
them. It shows nothing of streams, of memory that a graph reuses, or of a real driver.
"""

import contextlib
import os
import threading
from functools import partial
from types import SimpleNamespace

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves
from triton.runtime.interpreter import GridExecutor

from gpt3dist.ops.triton import backend, graphs

WAITING = {"item", "tolist", "nonzero", "equal", "__bool__", "__int__", "__float__", "__index__"}
PLACE = {"device": torch.device("cuda", 0), "is_cuda": True, "is_cpu": False}
card = SimpleNamespace(tape=None, may_wait=True, pinned=set(), copies=[])


class OnCard(Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl


def on_card(value):
    return isinstance(value, OnCard)


def tensors_in(value):
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, Tensor)]


def land_copies():
    while card.copies:
        Tensor.copy_(*card.copies.pop(0))


def wait(cause="synchronize"):
    if card.tape is not None or not card.may_wait:
        raise RuntimeError(f"{cause} waits for the card, which is forbidden here")
    land_copies()


def run_on_card(function, *args, **kwargs):
    result = function(*args, **kwargs)
    inputs, outputs = tensors_in((args, kwargs)), tensors_in(result)
    if card.tape is not None:
        card.tape.append((partial(function, *args, **kwargs), outputs))
    for tensor in outputs:
        if not any(tensor is given for given in inputs):
            tensor.__class__ = OnCard
    return result


def move(tensor, *args, copy=False, **kwargs):
    device, dtype, *_ = torch._C._nn._parse_to(*args, **kwargs)
    arrives = on_card(tensor) if device is None else device.type == "cuda"
    if arrives != on_card(tensor):
        wait("a blocking copy")
    convert = partial(
        Tensor.to, dtype=dtype or tensor.dtype, copy=copy or arrives != on_card(tensor)
    )
    return run_on_card(convert, tensor) if arrives else convert(tensor)


def copy_across(target, source, non_blocking=False):
    host = source if on_card(target) else target
    if not (non_blocking and host.untyped_storage().data_ptr() in card.pinned):
        wait("a blocking copy")
    elif on_card(source):
        card.copies.append((target, source.clone()))
        return target.fill_(99)
    return target.copy_(source)


def check_index(tensor, index):
    for part in index if isinstance(index, tuple) else [index]:
        if on_card(part) and not on_card(tensor):
            raise RuntimeError("a host tensor's indices are on the card")
        listed = hasattr(part, "__len__") and not (on_card(part) and part.dtype != torch.bool)
        if listed and on_card(tensor):
            wait("an index from the host, or a mask,")


class CudaRules(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), getattr(function, "__name__", "")
        tensors = tensors_in((args, kwargs))
        there = any(map(on_card, tensors))
        if name == "__get__" and there and function.__self__.__name__ in PLACE:
            return PLACE[function.__self__.__name__]
        if name in ("to", "cpu"):
            return move(*args, **kwargs) if name == "to" else move(*args, "cpu")
        if name == "copy_" and on_card(args[0]) != on_card(args[1]):
            return copy_across(*args, **kwargs)
        if name in ("__getitem__", "__setitem__"):
            check_index(*args[:2])
        elif there and not all(on_card(x) or not x.ndim for x in tensors):
            raise RuntimeError(f"{name} was given tensors on two devices")
        if there and name in ("numpy", "__array__"):
            raise TypeError("a tensor on the card cannot become an array")
        if kwargs.get("device") is not None and name != "device":
            there = torch.device(kwargs["device"]).type == "cuda"
            kwargs["device"] = "cpu" if there else kwargs["device"]
        if there and name in {*WAITING, "tensor"}:
            wait(name)
        if dtype := there and kwargs.pop("out_dtype", None):
            return run_on_card(lambda a, b: function(a.to(dtype), b.to(dtype), **kwargs), *args)
        pinned = kwargs.pop("pin_memory", False)
        result = run_on_card(function, *args, **kwargs) if there else function(*args, **kwargs)
        if pinned:
            card.pinned.add(result.untyped_storage().data_ptr())
        if there and "empty" in name:
            result.fill_(torch.nan if result.is_floating_point() else 99)
        return result


class Stream:
    def __init__(self, device=None):
        self.device = device

    def record_event(self):
        return SimpleNamespace(synchronize=land_copies)


class Graph:
    def capture_begin(self, pool, capture_error_mode):
        card.tape = self.tape = []

    def capture_end(self):
        card.tape = None

    def replay(self):
        with torch._C.DisableTorchFunction():
            for operation, outputs in self.tape:
                for output, new in zip(outputs, tensors_in(operation()), strict=True):
                    if output.data_ptr() != new.data_ptr():
                        output.copy_(new)


def launch(kernel, *args, _interpret=GridExecutor.__call__, **kwargs):
    if not all(map(on_card, tensors_in(args))):
        raise ValueError(f"{kernel.fn.__name__} was given a tensor on the host")
    with torch._C.DisableTorchFunction():
        plain = [arg.as_subclass(Tensor) if on_card(arg) else arg for arg in args]
        run_on_card(partial(_interpret, kernel, *plain, **kwargs))


def run_thread(thread, _run=threading.Thread.run):
    with CudaRules():  # a mode belongs to one thread
        _run(thread)


def pytest_configure():
    answers = {
        "is_available": True,
        "device_count": 1,
        "mem_get_info": (8 << 30, 8 << 30),
        "get_device_capability": (9, 0),
        "get_device_properties": SimpleNamespace(
            multi_processor_count=4, shared_memory_per_block_optin=227 << 10, major=9
        ),
        **dict.fromkeys(["stream", "device_of"], contextlib.nullcontext()),
        **dict.fromkeys(["set_device", "empty_cache", "graph_pool_handle", "current_blas_handle"]),
    }
    for name, answer in answers.items():
        setattr(torch.cuda, name, lambda *_, answer=answer: answer)
    torch.cuda.Stream = torch.cuda.current_stream = Stream
    torch.cuda.CUDAGraph, torch.cuda.synchronize = Graph, wait
    graphs._default_generator_set_aside = contextlib.nullcontext  # a CPU build has no generator
    torch.cuda.set_sync_debug_mode = lambda mode: setattr(card, "may_wait", mode != "error")
    GridExecutor.__call__, threading.Thread.run, backend.INTERPRETED = launch, run_thread, False
    os.environ["GPT3DIST_TEST_DEVICE"] = "cuda"
    CudaRules().__enter__()
