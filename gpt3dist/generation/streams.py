"""A request's chunks as an iterator. Leaving it early cancels the request."""

import queue
from collections.abc import AsyncGenerator, Callable, Generator
from concurrent.futures import Future
from typing import Any

from gpt3dist.generation.records import Chunk

# Starts the request, given where its chunks should go.
Start = Callable[[Callable[[Chunk], None]], Future[Any]]


def stream(start: Start) -> Generator[Chunk, None, None]:
    chunks: queue.SimpleQueue[Chunk | None] = queue.SimpleQueue()
    future = start(chunks.put)
    try:
        future.add_done_callback(lambda _: chunks.put(None))
        while chunk := chunks.get():
            yield chunk
        future.result()
    finally:
        future.cancel()


async def astream(start: Start) -> AsyncGenerator[Chunk, None]:
    import asyncio  # slow, and already loaded if this runs

    loop, chunks = asyncio.get_running_loop(), asyncio.Queue[Chunk | None]()

    def put(chunk: Chunk | None) -> None:
        if not loop.is_closed():
            loop.call_soon_threadsafe(chunks.put_nowait, chunk)

    future = start(put)
    try:
        future.add_done_callback(lambda _: put(None))
        while chunk := await chunks.get():
            yield chunk
        future.result()
    finally:
        future.cancel()
