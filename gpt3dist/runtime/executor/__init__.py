"""The Executor of an unsplit model, and the base of those that also drive other processes."""

import dataclasses
import logging
import os
from collections import deque
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from gpt3dist.errors import CheckpointError, EngineError
from gpt3dist.generation.capacity import Capacity
from gpt3dist.generation.executor import Executor, RopeSwitch, StepMemoryError
from gpt3dist.generation.step import SamplerOutput, SchedulerOutput
from gpt3dist.ops.capabilities import CAPABILITIES
from gpt3dist.ops.plan import Plan
from gpt3dist.ops.selection import Logits
from gpt3dist.runtime.commands import Command, SharedArrays, encode
from gpt3dist.runtime.failures import CLOSED, FailureMonitor
from gpt3dist.runtime.host import free_memory, imported_torch
from gpt3dist.runtime.settings import RankInfo, Settings

if TYPE_CHECKING:
    from gpt3dist.checkpoint import Checkpoint
    from gpt3dist.model.config import GPT3Config
    from gpt3dist.runtime.process_groups import Rendezvous
    from gpt3dist.runtime.worker import Worker

log = logging.getLogger("gpt3dist")

# A message to a worker is an array of int32: a plan, an encoded command, or this word and
# the arguments of `build_draft`.
BUILD_DRAFT = 2


class InProcessExecutor(Executor):
    """Runs this process's Worker. Subclasses reach the other ranks, by the methods at the end.

    Rank 0 is in the last pipeline stage. Earlier stages get a plan at `send`, and the last stage
    only at `forward`: it cannot take a second plan until rank 0 has joined in the first, so
    sending one early could block for ever.
    """

    worker: "Worker"
    shared_arrays: SharedArrays | None = None

    def __init__(
        self, info: RankInfo | None = None, failures: FailureMonitor | None = None
    ) -> None:
        self.info, self.failures = info or RankInfo((0,), 0), failures or FailureMonitor()
        self.pids = [os.getpid()]  # by rank
        self._in_flight = deque[np.ndarray]()  # plans that have been sent, oldest first

    def load(
        self,
        asked: Settings,
        checkpoint: "Checkpoint",
        meanwhile: Callable[[], None] = lambda: None,
    ) -> None:
        """Resolve the `auto` settings, size the KV cache, and load every rank's shard.

        `meanwhile` runs once the other ranks have begun to load, and before this one does.
        """
        # Imported here, so that the supervisor is already starting meanwhile.
        from gpt3dist.model.work import StepWeights
        from gpt3dist.runtime import sizing
        from gpt3dist.runtime.worker import Worker

        config = checkpoint.config
        self.settings = settings = self._resolve_defaults(asked, config)
        self.worker = worker = Worker(settings, self.info, self.failures)
        room = sizing.plan_capacity(settings, config, self.info)
        self.capacity, rendezvous = self._agree(checkpoint, room)
        try:
            meanwhile()
            worker.load(checkpoint, self.capacity, rendezvous)
            self._wait_until_ready()
        except BaseException:
            worker.close()
            raise
        backend = CAPABILITIES[settings.backend]
        self.batch_invariant = backend.batch_invariant
        self.asynchronous = backend.asynchronous and settings.pp == 1
        self.compute_bound = settings.device == "cpu"
        self._draft_bytes = worker.runner.program.draft_bytes()
        self.draft_share = self._draft_bytes / sizing.weight_bytes(settings, worker.shard)
        self._step_weights = StepWeights(config)
        if config.rope and (length := config.rope.switch_length):
            recomputes = config.rope.kind == "longrope"
            self.rope_switch = RopeSwitch(length, recomputes, config.max_positions)

    def weights_read(self, rows: int) -> float:
        return self._step_weights.read_with_head(rows)

    def execute(
        self, step: SchedulerOutput, next_step: SchedulerOutput | None = None
    ) -> SamplerOutput:
        try:
            if not step.wants_experts:
                return super().execute(step, next_step)
            # They are read before the next step is queued, which would overwrite them.
            self._queued_logits = self._queued_logits or self.forward()
            experts = self.worker.runner.chosen_experts(np.array(step.outputs, np.int64))
            output = super().execute(step, next_step)
            output.routed_experts = experts
            return output
        except Exception as error:
            # With several ranks, the others may be waiting in an all-reduce, and must be stopped.
            if not is_out_of_memory(error) or self.settings.ranks > 1:
                raise self.root_cause(error) from None
            self._in_flight.clear()
            raise StepMemoryError(
                f"this request's step ran out of memory even when alone; lower kv_memory to leave "
                f"more for activations, or ask for fewer beams or samples ({error})"
            ) from None

    def send(self, plan: Plan) -> None:
        self._in_flight.append(plan.data)
        if self.settings.pp > 1:
            try:  # the first stage has the highest ranks, and gets the plan first
                self._send_to(range(self.settings.ranks - 1, self.settings.tp - 1, -1), plan.data)
            except Exception as error:
                raise self.root_cause(error) from None

    def forward(self) -> Logits:
        logits = self._run_last_stage(self._in_flight.popleft())
        assert logits is not None
        return logits

    def build_draft(self, start: int = 0, end: int = 100) -> bool:
        size = self._draft_bytes * len(self.info.host_ranks)
        # The KV cache takes no memory until it is used, and must still fit then.
        kv_bytes = self.capacity.pages * self.capacity.page_bytes
        if not start and size + max(size, kv_bytes) > free_memory():
            return False
        try:  # speculation needs pp 1
            self._run_last_stage(np.array([BUILD_DRAFT, start, end], np.int32))
        except Exception as error:
            raise self.root_cause(error) from None
        return True

    def broadcast(self, function: Command, *arguments: Any) -> list[Any]:
        """`scatter` with the same arguments for every rank."""
        return self.scatter(function, lambda rank: arguments)

    def scatter(
        self, function: Command, arguments_of: Callable[[int], Sequence[Any] | None]
    ) -> list[Any]:
        """Run a command on the ranks that have arguments, all at once, and return their results.

        No step may be in flight. An error stops the engine, since the ranks may now differ.
        """
        try:
            ranks = []
            for rank in range(1, self.settings.ranks):
                if (arguments := arguments_of(rank)) is not None:
                    message = encode(function, arguments, self.shared_arrays)
                    self._send_to(range(rank, rank + 1), message)
                    ranks.append(rank)
            own = arguments_of(0)
            results = [] if own is None else [function(self.worker, *own)]
            results += [self._result_of(rank) for rank in ranks]
        except Exception as error:
            cause = self.root_cause(error)
            self.failures.fail(EngineError(f"the engine failed in {function.__name__}: {cause}"))
            raise self.failures.error or cause from cause
        if self.shared_arrays:
            self.shared_arrays.rewind()
        return results

    def _run_last_stage(self, message: np.ndarray) -> Logits | None:
        self._send_to(range(1, self.settings.tp), message)
        return self.worker.runner.execute(message)

    def _resolve_defaults(self, asked: Settings, config: "GPT3Config") -> Settings:
        """`auto` keeps Triton only if its self-test passes on every host's first rank."""
        from gpt3dist.runtime.placement import device_of, resolve_defaults, shard_of

        settings = resolve_defaults(asked, config, len(self.info.host_ranks))
        untested, failure = asked.backend == "auto" and settings.backend == "triton", None
        if untested and self.info.local_rank == 0:
            from gpt3dist.runtime.self_test import triton_failure

            placed = [
                (shard_of(settings, config, rank), device_of(settings, local_rank))
                for local_rank, rank in enumerate(self.info.host_ranks)
            ]
            failure = triton_failure(settings, placed)
        failures = self._all_gather(failure)
        for rank, failure in enumerate(failures):
            if untested and failure:
                cause = f"on rank {rank}, {failure}" if len(failures) > 1 else failure
                log.warning("gpt3dist is on the slower torch back end instead of Triton: %s", cause)
                return dataclasses.replace(settings, backend="torch")
        return settings

    # What follows is overridden where there are other ranks.

    def root_cause(self, error: Exception) -> Exception:
        """What to raise for an error on this rank; see `FailureMonitor.root_cause`."""
        return error

    def stop(self) -> None:
        """End the other ranks, which also ends any wait for them."""
        self.failures.fail(EngineError(CLOSED))

    def close(self) -> None:
        """Free the connections: after `stop`, once no thread can be sending."""

    def _all_gather(self, value: Any) -> list[Any]:
        """The value of each process that has an Executor. Forked workers have none."""
        return [value]

    def _agree(
        self, checkpoint: "Checkpoint", room: Capacity
    ) -> "tuple[Capacity, Rendezvous | None]":
        """The capacity of every rank, given the `room` on this host, and how the ranks connect.

        Other processes open the files themselves, so this also checks that they have one model.
        """
        return room, None

    def _wait_until_ready(self) -> None:
        """Block until every rank has loaded its shard."""

    def _send_to(self, ranks: range, message: np.ndarray) -> None:
        """Send a message from rank 0 to the workers of `ranks`."""

    def _result_of(self, rank: int) -> Any:
        """Wait for another rank to finish its command."""


def require_version(checkpoint: "Checkpoint", version: str) -> None:
    """`version` is that of the files which the first process on this host opened."""
    if checkpoint.files.version != version:
        raise CheckpointError(
            "the model's files were replaced while its processes were loading them; start again"
        )


def is_out_of_memory(error: Exception) -> bool:
    torch = imported_torch()
    return isinstance(error, (MemoryError, torch.OutOfMemoryError) if torch else MemoryError)
