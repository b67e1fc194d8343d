"""Everything that a Generator starts, and the order in which it is stopped."""

import contextlib
import os
import threading
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

from gpt3dist import checkpoint as checkpoints
from gpt3dist.errors import EngineError
from gpt3dist.generation.loop import Loop, Task
from gpt3dist.generation.request import Request
from gpt3dist.generation.sampling_params import ModelFacts
from gpt3dist.runtime.executor import InProcessExecutor
from gpt3dist.runtime.failures import CLOSED, on_engine_thread, refuse_in_callback, start_thread
from gpt3dist.runtime.settings import Settings, launched_ranks

if TYPE_CHECKING:
    from gpt3dist.checkpoint import Checkpoint
    from gpt3dist.runtime.colocated import FrontEnd, TrainedModel
    from gpt3dist.runtime.weights import WeightManager


class WeightsVersion(NamedTuple):
    """Tells apart the weights that one engine has run, since a module in memory keeps changing."""

    engine: str  # random
    updates: int = 0


class Engine:
    """A loaded Executor, and the generation loop that feeds it."""

    loop: "Loop | FrontEnd"
    stepper: Loop  # on rank 0: `loop` itself, or the one behind it
    module: Any = None  # the whole model in memory that it was made from
    live_model: "TrainedModel | None" = None  # under colocation

    def __init__(
        self,
        settings: Settings,
        speculate: bool,
        executor: InProcessExecutor,
        open_checkpoint: Callable[[], "Checkpoint"],
    ) -> None:
        self.executor, self._owner, self._closed = executor, os.getpid(), False
        self.cleanup = contextlib.ExitStack()  # runs once it has closed
        self.weights_version, self.asleep = WeightsVersion(os.urandom(8).hex()), False
        self._weights: WeightManager | None = None
        self._weights_lock = threading.Lock()
        try:
            try:
                self.checkpoint = open_checkpoint()
                self._load(settings, speculate)
                self.loop = self._start_loop(speculate)
            except Exception as error:
                if (cause := executor.root_cause(error)) is error:
                    raise
                raise cause from None
        except BaseException:
            executor.stop()
            executor.close()
            raise

    @contextlib.contextmanager
    def changing_weights(self) -> Iterator["WeightManager"]:
        """One thread at a time."""
        from gpt3dist.runtime.weights import WeightManager  # most engines never need it

        refuse_in_callback()  # before the lock, whose holder may be waiting for this thread
        with self._weights_lock:
            if error := self.loop.error:
                raise EngineError(str(error))
            self._weights = self._weights or WeightManager(self)
            yield self._weights

    def read_live_model(self) -> "Checkpoint":
        raise NotImplementedError

    def submit(self, work: list[Request] | Task) -> None:
        if os.getpid() != self._owner:  # a fork has none of our threads, and would wait for ever
            raise EngineError(
                "a Generator does not survive a fork; call it from threads, or make one in each "
                "process"
            )
        self.loop.submit(work)

    def call(
        self, run: Callable[[], Any], *, drain: bool, commit: Callable[[], None] = lambda: None
    ) -> Any:
        """The result of a Task. Under colocation every rank calls this, and gets rank 0's."""
        refuse_in_callback()
        self.submit(task := Task(run, drain, commit))
        try:
            return task.future.result()
        finally:
            if not task.future.cancel():  # after Ctrl-C, a task that has begun is waited for
                task.future.exception()

    def warm_up(self) -> None:
        if isinstance(self.loop, Loop):  # under colocation, idle time is the trainer's
            self.submit(Task(self.loop.warm_up, drain=False))

    def close(self) -> None:
        if self._closed or os.getpid() != self._owner:  # a fork of the caller may be exiting
            return
        self._closed = True
        self.loop.stop(EngineError(CLOSED))
        # A callback or the garbage collector can bring one of our own threads here.
        if on_engine_thread():
            start_thread("closing", self._shut_down)
        else:
            self._shut_down()

    def _first_load(self, settings: Settings) -> "Checkpoint":
        return self.checkpoint

    def _load(self, settings: Settings, speculate: bool) -> None:
        if settings.draft is None:
            return self.executor.load(settings, self._first_load(settings), self._read_facts)
        from gpt3dist.runtime.draft_model import DraftModel, open_draft

        draft = open_draft(settings, self.checkpoint, speculate)
        self.executor.load(settings, self._first_load(settings), self._read_facts)
        self.executor.draft_model = DraftModel(draft, self.executor)

    def _read_facts(self) -> None:
        """Parsing a tokenizer takes one core for a tenth of a second or more."""
        checkpoint = self.checkpoint
        config, tokenizer = checkpoint.config, checkpoint.load_tokenizer()
        eos_ids, bos_id = checkpoint.ends_and_begin()
        sizes, has_experts = (config.vocab_size, config.max_positions), config.experts is not None
        self.facts = ModelFacts(
            *sizes, eos_ids, bos_id, checkpoint.generation, tokenizer, has_experts
        )

    def _start_loop(self, speculate: bool) -> "Loop | FrontEnd":
        self.stepper = loop = Loop(self.executor, speculate, self.executor.worker.adopt_thread)
        self.executor.failures.on_error(loop.stop)
        return loop

    def _shut_down(self) -> None:
        self.executor.stop()
        self.loop.join()
        if self.executor.draft_model:
            self.executor.draft_model.unload()
        self.executor.worker.close()
        self.executor.close()
        self.module = self._weights = None  # both may hold the caller's model
        self.cleanup.close()


class ModuleEngine(Engine):
    """Over a copy of a model in this process's memory. It starts its own ranks under any launcher.

    Other ranks cannot read that memory, so all load zeros, and an update then sends the weights.
    """

    def __init__(self, settings: Settings, speculate: bool, module: Any) -> None:
        from gpt3dist.runtime.executor.multiprocess import MultiProcessExecutor
        from gpt3dist.runtime.modules import read_module

        tokenizer = checkpoints.open_tokenizer(settings.tokenizer) if settings.tokenizer else None
        self.module, checkpoint = module, read_module(module, tokenizer)
        executor = MultiProcessExecutor(settings) if settings.ranks > 1 else InProcessExecutor()
        super().__init__(settings, speculate, executor, lambda: checkpoint)
        try:
            if settings.ranks > 1:
                with self.changing_weights() as weights:
                    weights.update(None)
        except BaseException:
            self.close()
            raise

    def _first_load(self, settings: Settings) -> "Checkpoint":
        from gpt3dist.runtime.modules import blank

        return blank(self.checkpoint.config) if settings.ranks > 1 else self.checkpoint


def start_engine(settings: Settings, speculate: bool, replicas: int = 1) -> Engine:
    """Under torchrun, which holds `replicas` models, this returns only on each one's rank 0."""
    executor = InProcessExecutor()
    if launched_ranks() > 1:
        from gpt3dist.runtime.executor.torchrun import join_launch

        executor = join_launch(settings, replicas)
    elif settings.ranks > 1:
        from gpt3dist.runtime.executor.multiprocess import MultiProcessExecutor

        executor = MultiProcessExecutor(settings)
    return Engine(settings, speculate, executor, settings.open_checkpoint)
