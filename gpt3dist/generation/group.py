"""The sequences that grow from one prompt, as the scheduler sees them."""

from abc import ABC, abstractmethod
from array import array

from gpt3dist.generation.pages import ROOT, PagePool
from gpt3dist.generation.request import Request
from gpt3dist.generation.step import Step, ints
from gpt3dist.ops.plan import PAGE_TOKENS, pages_for


def worst_case(request: Request, width: int) -> int:
    """Pages for the prompt, stored once, and for `width` continuations of full length."""
    shared, rest = divmod(len(request.prompt), PAGE_TOKENS)
    if request.budget <= 1:  # the last token is never run
        return pages_for(len(request.prompt))
    return shared + width * pages_for(rest + request.budget - 1)


class Group(ABC):
    """It holds the prompt's full pages in `shared`, and all other pages in `owned`."""

    reuses_prefixes = True
    rereads_logits = False  # while it records, so no later step may have overwritten them

    def __init__(self, request: Request, width: int) -> None:
        self.request, self.prompt, self.recipe = request, request.prompt, request.recipe
        self.width = width  # rows in a decoding step, at most
        self.worst_pages = worst_case(request, width)
        self.unfilled = len(self.prompt)  # prompt tokens that no step has taken yet
        self.awaited = False  # its next rows depend on a step in flight
        self.finished = False
        self.shared, self.owned = ints(), set[int]()
        self._last_page = ints()  # the prompt's, if it is not full
        self._prefix = ROOT

    def prefill(self, step: Step, pool: PagePool, room: int) -> None:
        """Add up to `room` of the prompt's tokens to the step."""
        start = len(self.prompt) - self.unfilled
        while self.reuses_prefixes and not self._last_page and self.unfilled > PAGE_TOKENS:
            found = pool.acquire(self._prefix, self.prompt[start : start + PAGE_TOKENS])
            if found is None:
                break
            page, self._prefix = found
            self.shared.append(page)
            start, self.unfilled = start + PAGE_TOKENS, self.unfilled - PAGE_TOKENS
        end = start + min(room, self.unfilled)
        self.unfilled = len(self.prompt) - end
        for first in range(len(self.shared) * PAGE_TOKENS, end, PAGE_TOKENS):
            page = self._last_page.pop() if self._last_page else self.allocate(pool)
            if first + PAGE_TOKENS > end:
                self._last_page.append(page)
                break
            self.owned.remove(page)
            self.shared.append(page)
            self._prefix = pool.publish(
                self._prefix, self.prompt[first : first + PAGE_TOKENS], page
            )
        self._add_prompt_rows(step, start, end, self._last_page)

    def allocate(self, pool: PagePool) -> int:
        page = pool.allocate()
        self.owned.add(page)
        return page

    def fork(self, step: Step, pool: PagePool, pages: array) -> array:
        """A table of its own for a sequence whose last page, partly filled, another continues."""
        copy = self.allocate(pool)
        step.copies.extend((pages[-1], copy))
        return pages[:-1] + ints([copy])

    def grow(self, pool: PagePool, pages: array, length: int) -> None:
        """Extend a sequence's own pages until it can hold `length` tokens in all."""
        while (len(self.shared) + len(pages)) * PAGE_TOKENS < length:
            pages.append(self.allocate(pool))

    def keep_only(self, pool: PagePool, pages: set[int]) -> None:
        for page in self.owned - pages:
            pool.release(page)
        self.owned &= pages

    def release(self, pool: PagePool) -> None:
        self.keep_only(pool, set())
        while self.shared:  # last first, so that a prefix outlives its continuations
            pool.release(self.shared.pop())

    @abstractmethod
    def _add_prompt_rows(self, step: Step, start: int, end: int, last_page: array) -> None: ...


class GrowingGroup(Group):
    """A group that generates: once its prompt is in, it adds rows to step after step."""

    pages_ahead = 0  # beyond the worst case, held from `add_rows_ahead` to `ask_ahead`

    def _add_prompt_rows(self, step: Step, start: int, end: int, last_page: array) -> None:
        complete = not self.unfilled
        row = step.add_rows(self.prompt[start:end], start, complete, self.shared, last_page)
        if complete:
            self._begin(step, row, last_page)

    @abstractmethod
    def _begin(self, step: Step, row: int, last_page: array) -> None:
        """Ask for the first tokens, from the logits in `row`."""

    @abstractmethod
    def decode(self, step: Step, pool: PagePool) -> None:
        """Add the rows that follow from the last recorded step."""

    @abstractmethod
    def add_rows_ahead(self, step: Step, pool: PagePool, awaited: Step) -> None:
        """Add the rows that will follow from `awaited`, whose choices are still on the device."""

    @abstractmethod
    def ask_ahead(self, step: Step, pool: PagePool) -> None:
        """Now that `awaited` is recorded, ask for the tokens after those rows."""
