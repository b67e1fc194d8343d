"""A job from start to end."""

import inspect
import itertools
import logging
import os
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from gpt3dist.arguments import StrPath, integer
from gpt3dist.generation.options import check_options
from gpt3dist.generator import Generator
from gpt3dist.jobs.dispatcher import Dispatcher
from gpt3dist.jobs.identity import ModelIdentity, describe_task, ignored_settings, task_change
from gpt3dist.jobs.output import START_AGAIN, Output, record_of
from gpt3dist.jobs.replicas import LaunchedGenerator, LocalReplica, RemoteReplica, serve_launched
from gpt3dist.jobs.source import Source
from gpt3dist.jobs.task import Answer, Task
from gpt3dist.runtime.replicas import ReplicaProcess, launched_link, share_of
from gpt3dist.runtime.settings import MAX_RANKS, Settings, launched_rank, launched_ranks

_WRITE_SECONDS = 0.5  # each write costs an fsync
_ENGINE_ARGUMENTS = [*inspect.signature(Generator).parameters][1:]


@dataclass(frozen=True)
class Summary:
    rows: int  # in the output, which is now complete
    failed: int  # of those
    resumed: int  # of those, already there when this run began
    tokens: int  # generated or scored by this run
    seconds: float  # of this run, after loading


def run_job(
    input: StrPath,
    output: StrPath,
    model: StrPath | Generator,
    *,
    dp: int = 1,
    score: bool = False,
    format: str = "auto",
    overwrite: bool = False,
    progress: bool = False,
    **arguments: Any,
) -> Summary:
    """Answer each row of `input` with a line of `output`. Calling it again resumes.

    `arguments` are Generator's (`tp=2`) and generation options (`beam_width=4`). `model` may be
    an open Generator instead. `progress` shows a bar on stderr.
    """
    dp = integer(1, MAX_RANKS).check("dp", dp)
    engine = {name: arguments.pop(name) for name in _ENGINE_ARGUMENTS if name in arguments}
    options = check_options(arguments)
    if isinstance(model, Generator) and (engine or dp > 1):
        raise ValueError(f"{next(iter(engine), 'dp')} needs a model's name, not an open Generator")
    Settings(**{name: engine[name] for name in ("tp", "pp") if name in engine})  # checks them
    engine["model"] = model
    with ExitStack() as stack:
        generator = model if isinstance(model, Generator) else None
        if not generator and launched_rank():  # it touches no file
            serve_launched(engine, dp)
        source = Source(Path(input).expanduser(), format)
        task = Task(source.format, options, score, source.has_numeric_ids)
        job = describe_task(source, task)
        out = stack.enter_context(_opened(Path(output).expanduser(), source, overwrite))
        _refuse(out, out.saved and task_change(out.saved, job))
        task = replace(task, ignored_settings=ignored_settings(out.saved))

        dispatcher, links, files_version = Dispatcher(), [], None
        if not generator and launched_ranks() > 1:
            generator = launched = stack.enter_context(LaunchedGenerator(dp, **engine))
            ranks = launched.settings.ranks
            links = [launched_link(launched.control, index * ranks) for index in range(1, dp)]
        elif not generator:
            for index in range(1, dp if out.rows < source.count else 1):  # all load side by side
                process = ReplicaProcess(RemoteReplica.__module__, index, (engine, index, dp))
                links.append(stack.enter_context(closing(process)).link)
            generator = stack.enter_context(Generator(**share_of(engine, 0, dp)))
            files_version = generator.checkpoint.files.version
        for index, link in enumerate(links, 1):
            deliver = dispatcher.inbox(index)
            dispatcher.replicas[index] = RemoteReplica(link, task, deliver, files_version)
        task.check(generator)
        identity = stack.enter_context(closing(ModelIdentity(generator, out.files)))
        _refuse(out, out.saved and identity.change(out.saved))
        local = LocalReplica(generator, task, dispatcher.inbox(0))
        dispatcher.replicas[0] = stack.enter_context(closing(local))

        if out.saved:
            out.resume()
            if out.rows < source.count and not identity.has_numerics_of(out.saved):
                logging.getLogger("gpt3dist").warning(
                    "this job was started by another release, so its remaining rows can differ "
                    "from an unbroken run's; see the changelog"
                )
        writer = _Writer(out, source, job, None if out.saved else identity.describe())
        rows = itertools.islice(source.rows(), out.rows, None)
        runs = dispatcher.answers(rows, generator.capacity.batch, _WRITE_SECONDS)
        return writer.run(runs, stack.enter_context(_bar(progress, out.rows, source.count)))


class _Writer:
    """A new job's first write waits for `model`, its identity, while the rows run."""

    def __init__(
        self, out: Output, source: Source, job: dict[str, Any], model: Future[dict[str, Any]] | None
    ) -> None:
        self._out, self._source, self._job, self._model = out, source, job, model
        self._pending: list[Answer] = []

    def run(self, runs: Iterator[list[Answer]], advance: Callable[[int], Any]) -> Summary:
        out = self._out
        began = due = time.perf_counter()
        failed, tokens = out.failed, 0
        try:
            for answers in runs:
                self._pending += answers
                failed += sum(answer.failed for answer in answers)
                tokens += sum(answer.tokens for answer in answers)
                advance(len(answers))
                if time.perf_counter() >= due and self._ready():
                    self._write()
                    due = time.perf_counter() + _WRITE_SECONDS
        except BaseException:  # keep what is done
            if self._ready():
                self._write()
            raise
        self._write()
        out.finish()
        return Summary(self._source.count, failed, out.rows, tokens, time.perf_counter() - began)

    def _ready(self) -> bool:
        return bool(self._pending) and (self._model is None or self._model.done())

    def _write(self) -> None:
        answers, self._pending = self._pending, []  # a write that fails is not tried again
        self._source.check_unchanged()
        if self._model:
            self._out.begin(self._job | self._model.result())
            self._model = None
        if answers:
            self._out.write(answers)


def _opened(path: Path, source: Source, overwrite: bool) -> Output:
    for written in (path, record_of(path)):
        if written.exists() and written.samefile(source.path):
            raise ValueError(f"{written} is the input; choose another output")
    return Output(path, overwrite)


def _refuse(out: Output, change: Any) -> None:
    if change:
        raise ValueError(
            f"{out.path} was started {change}; run it as before to resume, {START_AGAIN}"
        )


@contextmanager
def _bar(shown: bool, done: int, total: int) -> Iterator[Callable[[int], Any]]:
    if not shown:
        yield lambda rows: None
        return
    from tqdm import tqdm

    # Rows end a batch at a time, so the rate is the whole run's. A log gets few updates.
    interval = 0.2 if os.isatty(2) else 30
    with tqdm(
        initial=done, total=total, unit=" rows", smoothing=0, miniters=0, mininterval=interval
    ) as bar:
        yield bar.update
