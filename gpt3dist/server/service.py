"""A generation request from its body to its reply."""

import asyncio
import json
import logging
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

from aiohttp import web

from gpt3dist.errors import NamedError
from gpt3dist.generation.options import CONSTRAINTS
from gpt3dist.server.call import Call, Work
from gpt3dist.server.errors import HTTPError, as_http_error
from gpt3dist.server.guards import read_object
from gpt3dist.server.job import Job, StreamNotifier
from gpt3dist.server.limits import Limits
from gpt3dist.server.metrics import Metrics
from gpt3dist.server.model import ServedModel
from gpt3dist.server.sending import send_events, send_json

Parse = Callable[[ServedModel, dict[str, Any]], Call]
Convert = Callable[[ServedModel, dict[str, Any]], dict[str, Any]]

_log = logging.getLogger(__package__)


class Service:
    def __init__(self, model: ServedModel, limits: Limits, log_prompts: bool) -> None:
        self.model, self.limits, self._log_prompts = model, limits, log_prompts
        self.sequences = 0  # of the requests under way
        self.draining = False
        self.metrics = Metrics(model.generator)
        self.metrics.sequences.set_function(lambda: self.sequences)
        self._notifier = StreamNotifier()
        # Constraints can take seconds to compile, so plain requests never queue behind them.
        self._workers = ThreadPoolExecutor(4, "gpt3dist-requests")
        self._compilers = ThreadPoolExecutor(2, "gpt3dist-constraints")

    def check_health(self) -> None:
        if error := self.model.generator.error:
            raise HTTPError(503, f"the engine has stopped: {error}")
        if self.draining:
            raise HTTPError(503, "the server is shutting down")

    async def answer(self, parse: Parse, request: web.Request) -> web.StreamResponse:
        self.check_health()
        started, job = time.monotonic(), Job(self._notifier)
        with self._holding(1):  # before the body is read, so that uploads are bounded too
            call = parse(self.model, await read_object(request, self.limits.stall_seconds))
            self.limits.check_sequences(len(call.prompts), call.width)
            if self._log_prompts and call.may_log:
                _log.info("prompts: %r", call.prompts)
            with self._holding(len(call.prompts) * call.width - 1):
                try:
                    return await self._run(request, call, job)
                except NamedError as error:
                    failure = as_http_error(error)
                    failure.param = call.field_names.get(failure.param or "", failure.param)
                    raise failure from error
                finally:
                    job.cancel()
                    self.metrics.generated_tokens.inc(job.generated)
                    self.metrics.request_seconds.observe(time.monotonic() - started)
                    if job.first_chunk_at:
                        self.metrics.first_chunk_seconds.observe(job.first_chunk_at - started)

    async def convert(self, function: Convert, request: web.Request) -> web.StreamResponse:
        """For the routes that need only the tokenizer."""
        self.check_health()
        in_thread, patience = asyncio.get_running_loop().run_in_executor, self.limits.stall_seconds
        with self._holding(1):
            body = await read_object(request, patience)
            reply = await in_thread(self._workers, lambda: json.dumps(function(self.model, body)))
            return await send_json(request, reply.encode(), patience)

    def close(self) -> None:
        for pool in (self._workers, self._compilers):
            pool.shutdown(wait=False, cancel_futures=True)

    async def _run(self, request: web.Request, call: Call, job: Job) -> web.StreamResponse:
        in_thread, patience = asyncio.get_running_loop().run_in_executor, self.limits.stall_seconds
        compiles = call.options.keys() & CONSTRAINTS or call.options.get("tools")
        pool = self._compilers if compiles else self._workers
        if call.stream:
            work = await in_thread(pool, self._submit, call, job, True)
            return await send_events(request, call.events(work, job), call.error_event, patience)
        work = await in_thread(pool, self._submit, call, job, False)
        results = await job.scores(), await job.completions()
        reply = await in_thread(self._workers, lambda: json.dumps(call.reply(work, *results)))
        return await send_json(request, reply.encode(), patience)

    def _submit(self, call: Call, job: Job, stream: bool) -> Work:
        work = call.prepare()
        worst = work.reply_tokens(self.model.context)
        if not work.open_ended:
            self.limits.check_reply(worst)
        elif worst > self.limits.max_reply_tokens:  # it is held to the limit as it grows
            job.most_tokens = self.limits.max_reply_tokens
        job.submit(self.model.generator, work, stream)
        self.metrics.prompt_tokens.inc(sum(map(len, work.prompts)))
        return work

    @contextmanager
    def _holding(self, sequences: int) -> Iterator[None]:
        if self.sequences + sequences > (most := self.limits.max_queue):
            message = f"the queue of {most} sequences has no room; try again shortly"
            raise HTTPError(429, message, {"Retry-After": "1"})
        self.sequences += sequences
        try:
            yield
        finally:
            self.sequences -= sequences
