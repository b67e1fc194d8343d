"""Continuous batching: which groups run, and which of their rows make the next step."""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field

from gpt3dist.errors import NoRoomError
from gpt3dist.generation.beams import BeamGroup
from gpt3dist.generation.group import Group, GrowingGroup, worst_case
from gpt3dist.generation.pages import PagePool
from gpt3dist.generation.request import Request
from gpt3dist.generation.runner import Capacity
from gpt3dist.generation.sampling import SampleGroup
from gpt3dist.generation.scoring import ScoreGroup
from gpt3dist.generation.step import Step
from gpt3dist.ops.plan import PAGE_TOKENS


def _width(request: Request, capacity: Capacity) -> int:
    """Sequences that run together. Samples that do not fit at once take turns."""
    options = request.recipe.options
    width = options.beam_width or options.n
    divisible = not (options.beam_width or options.choices)
    while divisible and width > 1 and worst_case(request, width) > capacity.pages:
        width = -(-width // 2)
    return width


def check_fits(request: Request, capacity: Capacity) -> None:
    if (pages := worst_case(request, _width(request, capacity))) > capacity.pages:
        raise NoRoomError(pages * PAGE_TOKENS, capacity.pages * PAGE_TOKENS)


def _groups(request: Request, capacity: Capacity) -> list[Group]:
    if request.scoring:
        return [ScoreGroup(request)]
    if request.recipe.options.beam_width:
        return [BeamGroup(request, capacity.batch // 16)]
    numbers, width = range(request.recipe.options.n), _width(request, capacity)
    return [SampleGroup(request, numbers[first : first + width]) for first in numbers[::width]]


@dataclass
class _Call:
    """Waiting work. A request becomes groups only when it is next, since they take memory."""

    requests: deque[Request]
    groups: deque[Group] = field(default_factory=deque)


class Scheduler:
    """A group is admitted when its worst case fits, so one that runs can always finish."""

    def __init__(self, capacity: Capacity) -> None:
        self.capacity = capacity
        self.pool = PagePool(capacity.pages)
        self.running: list[Group] = []
        self._calls: deque[_Call] = deque()  # they take turns
        self._reserved = 0

    def __bool__(self) -> bool:
        return bool(self.running or self._calls)

    def __iter__(self) -> Iterator[Request]:
        yield from (group.request for group in self.running)
        for call in self._calls:
            yield from (group.request for group in call.groups)
            yield from call.requests

    def add(self, requests: list[Request]) -> None:
        if requests:
            self._calls.append(_Call(deque(requests)))

    def update(self) -> None:
        """Drop the groups that are finished, cancelled or failed, and admit waiting ones."""
        running = []
        for group in self.running:
            if group.finished or group.request.future.done():
                group.finished = True
                group.release(self.pool)
                self._reserved -= group.worst_pages
            else:
                running.append(group)
        self.running = running
        if self._calls:
            self._admit()

    def has_room_ahead(self) -> bool:
        """For a step that runs before the one in flight is recorded."""
        pages = self._reserved + sum(group.pages_ahead for group in self.awaited())
        return pages <= self.capacity.pages

    def awaited(self) -> list[GrowingGroup]:
        return [g for g in self.running if g.awaited and isinstance(g, GrowingGroup)]

    def plan(self, after: Step | None = None) -> Step | None:
        """Decoding rows first, then prompts in order of arrival. None if there are no rows.

        Awaited groups have rows only if their step is given as `after`.
        """
        capacity, step = self.capacity, Step()
        if after:
            for awaited in self.awaited():
                awaited.add_rows_ahead(step, self.pool, after)
        share = -(-sum(group.width for group in self.running) // capacity.depth)
        for group in self.running:
            ready = not (group.unfilled or group.awaited)
            if (
                ready
                and isinstance(group, GrowingGroup)
                and (step.rows < share or capacity.depth == 1)
            ):
                group.decode(step, self.pool)
        limit = step.rows + capacity.prefill
        scored_limit = min(len(step.outputs) + capacity.batch, capacity.outputs)
        for group in self.running:
            if not group.unfilled:
                continue
            room = limit - step.rows
            if isinstance(group, ScoreGroup):  # each row has logits, which are large
                room = min(room, scored_limit - len(step.outputs))
            if room <= 0 or len(step.outputs) == capacity.outputs:
                break
            group.prefill(step, self.pool, room)
        return step if step.rows else None

    def _admit(self) -> None:
        capacity = self.capacity
        widths = [group.width for group in self.running]
        # A very wide group counts as half a batch, so that it never shuts the others out.
        load, rows = sum(min(width, capacity.batch // 2) for width in widths), sum(widths)
        while self._calls:
            call = self._calls[0]
            if not call.groups:
                while len(call.requests) > 1 and call.requests[0].future.done():
                    call.requests.popleft()  # a cancelled call's prompts need no groups
                call.groups += _groups(call.requests.popleft(), capacity)
            group = call.groups[0]
            if not group.request.future.done():
                if (
                    load >= capacity.batch
                    or rows + group.width > capacity.outputs
                    or self._reserved + group.worst_pages > capacity.pages
                ):
                    return
                load, rows = load + min(group.width, capacity.batch // 2), rows + group.width
                self._reserved += group.worst_pages
                self.running.append(group)
            call.groups.popleft()
            self._calls.popleft()
            if call.groups or call.requests:
                self._calls.append(call)
