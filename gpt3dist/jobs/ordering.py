"""Running rows that share a prefix together, while that prefix is in the prefix cache."""

import itertools
from collections import deque
from collections.abc import Callable, Iterator

from gpt3dist.jobs.source import Row
from gpt3dist.jobs.task import Answer

# About two KV pages of English. Less would not repay the rows that are held back for it.
_SHARED_CHARACTERS = 128
# Rows are reordered within a window, and a kill can lose a window's work. The first is small so
# that results appear early, and each is twice the one before.
_FIRST_WINDOW_ROWS, _MOST_WINDOW_ROWS, _MOST_WINDOW_CHARACTERS = 256, 2048, 16 << 20


def group_by_prefix(prompts: list[str]) -> list[int]:
    """An order of the indices in which prompts that share a long prefix are adjacent.

    A group takes its first member's place, so prompts that share nothing keep their order.
    """
    order, stack = [], [list(range(len(prompts)))]
    while stack:
        members, groups = stack.pop(), dict[str | int, list[int]]()
        if len(members) > 2:
            start = _common_length([prompts[i] for i in members])
            for i in members:
                piece = prompts[i][start : start + _SHARED_CHARACTERS]
                groups.setdefault(piece if len(piece) == _SHARED_CHARACTERS else i, []).append(i)
            stack += reversed(groups.values())
        else:
            order += members
    return order


def _common_length(texts: list[str]) -> int:
    first, last = min(texts), max(texts)  # what these two share, all do
    return next(
        (i for i, (a, b) in enumerate(zip(first, last, strict=False)) if a != b), len(first)
    )


class PrefixOrder:
    """Numbers rows in their order of dispatch, and puts the answers back in input order."""

    def __init__(self, rows: Iterator[Row], prompt_of: Callable[[Row], str]) -> None:
        self._rows, self._prompt_of = rows, prompt_of
        self._waiting: deque[Row] = deque()  # in input order
        self._answers: dict[int, Answer] = {}  # by dispatch number

    def rows(self) -> Iterator[Row]:
        numbers, size = itertools.count(), _FIRST_WINDOW_ROWS
        while window := self._window(size):
            order = group_by_prefix([self._prompt_of(row) for row in window])
            for index in order:
                window[index] = window[index]._replace(number=next(numbers))
            self._waiting += window
            yield from (window[index] for index in order)
            size = min(2 * size, _MOST_WINDOW_ROWS)

    def restore(self, answers: list[Answer]) -> list[tuple[Row, Answer]]:
        """The rows, in input order, that no unanswered row precedes any longer."""
        self._answers.update((answer.number, answer) for answer in answers)
        done = []
        while self._waiting and self._waiting[0].number in self._answers:
            row = self._waiting.popleft()
            done.append((row, self._answers.pop(row.number)))
        return done

    def _window(self, size: int) -> list[Row]:
        window, characters = [], 0
        for row in itertools.islice(self._rows, size):
            window.append(row)
            if (characters := characters + len(row.text)) > _MOST_WINDOW_CHARACTERS:
                break
        return window
