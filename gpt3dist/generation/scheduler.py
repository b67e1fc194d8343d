"""Continuous batching: which groups run, and which of their rows make the next step."""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field

from gpt3dist.errors import EngineError, NoRoomError
from gpt3dist.generation.beams import BeamGroup
from gpt3dist.generation.capacity import Capacity
from gpt3dist.generation.executor import Executor
from gpt3dist.generation.group import SequenceGroup, most_pages
from gpt3dist.generation.kv_cache import KVCacheManager
from gpt3dist.generation.request import Request
from gpt3dist.generation.sampling import SampleGroup
from gpt3dist.generation.scoring import ScoreGroup
from gpt3dist.generation.step import SamplerOutput, SchedulerOutput
from gpt3dist.ops.plan import PAGE_TOKENS

# A step adds at most one page to a sequence. Admission leaves room for two, so that a page's worth
# of steps passes before it can lead to a preemption.
_STEP_PAGES, _ADMISSION_PAGES = 1, 2


def _width(request: Request, capacity: Capacity) -> int:
    """Sequences that run together. Samples that might not fit at once take turns."""
    options = request.params.options
    width = options.beam_width or options.n
    divisible = not (options.beam_width or options.choices)
    while divisible and width > 1 and most_pages(request, width) > capacity.pages:
        width = -(-width // 2)
    return width


def check_fits(request: Request, capacity: Capacity) -> None:
    """A group must be able to finish when it has all the KV memory to itself."""
    if (pages := most_pages(request, _width(request, capacity))) > capacity.pages:
        raise NoRoomError(pages * PAGE_TOKENS, capacity.pages * PAGE_TOKENS)


@dataclass
class _Call:
    """Waiting work. A request becomes groups only when it is next, since they take memory."""

    requests: deque[Request]
    groups: deque[SequenceGroup] = field(default_factory=deque)


class Scheduler:
    """Admits groups on their present need, and preempts the newest when pages run out.

    The oldest group is never preempted for pages and fits alone, so it always finishes.
    """

    def __init__(self, executor: Executor) -> None:
        self.capacity, self._rope = executor.capacity, executor.rope_switch
        self._compute_bound = executor.compute_bound and not executor.asynchronous
        self.kv = KVCacheManager(self.capacity.pages)
        self.running: list[SequenceGroup] = []  # oldest first
        self.preemptions = 0
        self._preempted: deque[SequenceGroup] = deque()  # oldest first, and newer than `running`
        self._calls: deque[_Call] = deque()  # they take turns
        self._most_pages = 0  # that the running groups could grow to
        self._some_done = False  # a running group may have finished or been cancelled
        # Halved when a step runs out of working memory, and raised again as groups finish.
        self._max_groups, self._max_prefill = self.capacity.batch, self.capacity.prefill

    def __bool__(self) -> bool:
        return bool(self.running or self._preempted or self._calls)

    def __iter__(self) -> Iterator[Request]:
        yield from (group.request for group in (*self.running, *self._preempted))
        for call in self._calls:
            yield from (group.request for group in call.groups)
            yield from call.requests

    def add(self, requests: list[Request]) -> None:
        if not self:
            self._max_groups, self._max_prefill = self.capacity.batch, self.capacity.prefill
        if requests:
            self._calls.append(_Call(deque(requests)))

    def make_room(self, can_preempt: bool) -> bool:
        """Retire, preempt and admit groups, so that each running one has the pages for a step.

        `can_preempt` says that no step is in flight. False if that has to be waited for.
        """
        if self._some_done:
            self._retire()
        while self._most_pages > self.kv.size and self._spare_pages(_STEP_PAGES) < 0:
            if not can_preempt:
                return False
            self.preempt_newest()
        if (self._preempted or self._calls) and len(self.running) < self._max_groups:
            self._admit()
        return True

    def schedule(self) -> SchedulerOutput | None:
        """The next step, after `make_room`. None if no group has rows for it."""
        return self._fill(SchedulerOutput())

    def schedule_overlapped(self, previous: SchedulerOutput) -> SchedulerOutput | None:
        """The step after `previous`, before its tokens are known. None if that cannot be done.

        The rows of sequences that turn out to have finished are ignored.
        """
        groups = [group for group in self.running if group.in_flight]
        extra = sum([group.overlap_pages for group in groups])
        if any(group.rereads_logits for group in groups) or (
            self._most_pages + extra > self.kv.size and self._spare_pages(_STEP_PAGES) < extra
        ):
            return None
        step = SchedulerOutput()
        step.overlapped = [group for group in groups if group.decode_overlapped(step, previous)]
        return self._fill(step)

    def update(
        self, step: SchedulerOutput, output: SamplerOutput, next_step: SchedulerOutput | None
    ) -> None:
        """Give each group its results. An overlapped `next_step` can then be asked for tokens."""
        for group in step.groups:
            if group.finished:
                continue
            try:
                group.update(output)
            except Exception as error:  # it concerns this request alone
                group.fail(error)
            if group.finished:
                self._some_done = True
            elif self._rope:
                group.switch_rope_if_due()
        if next_step:
            for group in next_step.overlapped:
                if not group.finished:
                    group.request_tokens(next_step)

    def preempt_newest(self) -> None:
        """With no step in flight. The group is recomputed before any new one is admitted."""
        group = self.running.pop()
        self._release(group)
        self._preempted.appendleft(group)
        self.preemptions += 1

    def recover(self, lost_steps: list[SchedulerOutput], message: str) -> None:
        """After a step ran out of working memory: start the groups over, in smaller steps.

        A group fails only if its step could not have been smaller.
        """
        self._retire()
        prefill_rows = max([step.prefill_rows for step in lost_steps], default=0)
        if prefill_rows > PAGE_TOKENS:
            self._max_prefill = prefill_rows // 2
        elif len(self.running) == 1:
            self.running[0].fail(EngineError(message))
            self._retire()
        self._max_groups = max(len(self.running) // 2, 1)
        while self.running:
            self.preempt_newest()
        self.kv.clear_prefix_cache()  # it lists the pages that the lost steps were to fill

    def _fill(self, step: SchedulerOutput) -> SchedulerOutput | None:
        """Add decoding rows first, then chunks of prompts in order of arrival."""
        capacity, prefilling = self.capacity, []
        share = capacity.rows
        if capacity.depth > 1:  # each pipeline stage gets a microbatch
            share = -(-sum([group.width for group in self.running]) // capacity.depth)
        for group in self.running:
            if group.prefilling:
                prefilling.append(group)
            elif not group.in_flight and step.rows < share:
                group.decode(step)
        decode_rows = step.rows
        scored_limit = min(len(step.outputs) + capacity.batch, capacity.outputs)
        for group in prefilling:
            room = decode_rows + self._max_prefill - step.rows
            if group.request.scoring:  # each row has logits, which are large
                room = min(room, scored_limit - len(step.outputs))
            if room <= 0 or len(step.outputs) == capacity.outputs:
                break
            group.prefill(step, room)
        step.prefill_rows = step.rows - decode_rows
        return step if step.rows else None

    def _spare_pages(self, pages_each: int) -> int:
        needed = sum([group.pages_needed(pages_each) for group in self.running])
        return self.kv.size - self.kv.in_use - needed

    def _note_done(self, _: object) -> None:
        """Called from any thread, when a request has its result or is cancelled."""
        self._some_done = True

    def _retire(self) -> None:
        """Drop the groups that are finished, cancelled or failed."""
        self._some_done, running = False, []
        for group in self.running:
            if group.finished or group.request.future.done():
                group.finished = True
                self._release(group)
                self._max_groups = min(self._max_groups + 1, self.capacity.batch)
                self._max_prefill = min(self._max_prefill + PAGE_TOKENS, self.capacity.prefill)
            else:
                running.append(group)
        self.running = running

    def _release(self, group: SequenceGroup) -> None:
        group.free()
        self._most_pages -= group.most_pages

    def _admit(self) -> None:
        capacity, spare = self.capacity, None
        widths = [group.width for group in self.running]
        # A very wide group counts as half a batch, so that it never shuts the others out.
        load, rows = sum([min(width, capacity.batch // 2) for width in widths]), sum(widths)
        while queue := self._preempted or self._next_call_groups():
            group = queue[0]
            if not group.request.future.done():
                full = load >= capacity.batch or len(self.running) >= self._max_groups
                if full or rows + group.width > capacity.outputs:
                    return
                if self._most_pages + group.most_pages > self.kv.size:
                    spare = self._spare_pages(_ADMISSION_PAGES) if spare is None else spare
                    if (spare := spare - group.pages_needed(_ADMISSION_PAGES)) < 0:
                        return
                load, rows = load + min(group.width, capacity.batch // 2), rows + group.width
                self._most_pages += group.most_pages
                self.running.append(group)
                group.request.future.add_done_callback(self._note_done)
            queue.popleft()
            if queue is not self._preempted and ((call := self._calls.popleft()).requests or queue):
                self._calls.append(call)

    def _next_call_groups(self) -> deque[SequenceGroup] | None:
        """The waiting groups of the call whose turn it is."""
        if not self._calls:
            return None
        call = self._calls[0]
        if not call.groups:
            while len(call.requests) > 1 and call.requests[0].future.done():
                call.requests.popleft()  # a cancelled call's prompts need no groups
            call.groups += self._groups(call.requests.popleft())
        return call.groups

    def _groups(self, request: Request) -> list[SequenceGroup]:
        kv, rope = self.kv, self._rope
        if request.scoring:
            return [ScoreGroup(request, kv, rope)]
        if request.params.options.beam_width:
            return [BeamGroup(request, kv, rope, self._compute_bound)]
        numbers, width = range(request.params.options.n), _width(request, self.capacity)
        return [SampleGroup(request, numbers[i : i + width], kv, rope) for i in numbers[::width]]
