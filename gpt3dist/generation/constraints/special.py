"""Special tokens that a pattern names, such as the catalogue ids in <a_\\d+><b_\\d+>.

llguidance matches bytes. So it is told that a special token spells MARK and then its name, and
MARK is put into the pattern wherever that names one. Ordinary tokens may not write MARK, so there
the name comes only as its token, as `encode` gives it. A pattern that names none allows none.
"""

import re
from collections.abc import Iterator
from functools import cached_property

from llguidance import LLMatcher, LLTokenizer, regex_to_lark

from gpt3dist.text.tokenizer import any_of

MARK = "\U0010fffd"
MARK_BYTE = MARK.encode()[:1]  # begins only the private-use characters of Unicode's last plane

_MAX_SUBPATTERNS = 256  # each takes a millisecond or two to compile
_SYNTAX = re.compile(r"[\\.+*?()|\[\]{}^$]")
_BRACKETED = re.compile(r"\W.*\W")
_RUN = re.compile("[0-9]+|[A-Za-z]+")
_LITERAL = re.compile(r"(?:[^\\.+*?()|\[\]{}^$]|\\[^A-Za-z0-9])*")


class SpecialNames:
    """Marks the names in a grammar's texts and patterns, and gathers their ids in `named`."""

    def __init__(self, names: dict[int, str]) -> None:
        self._ids = {name: token for token, name in names.items()}
        self._marks: dict[str, str] = {}  # by subpattern
        self._compiled = 0
        self.named: set[int] = set()

    def mark_text(self, text: str) -> str:
        def mark(found: re.Match[str]) -> str:
            self.named.add(self._ids[found[0]])
            return MARK + found[0]

        return self._names.sub(mark, text) if any(char in text for char in self._openers) else text

    def mark_pattern(self, pattern: str) -> str:
        return self._subpatterns.sub(lambda found: self._mark(found[0]) + found[0], pattern)

    @cached_property
    def _openers(self) -> set[str]:
        return {name[0] for name in self._ids}

    @cached_property
    def _names(self) -> re.Pattern[str]:
        return any_of(self._ids)

    @cached_property
    def _subpatterns(self) -> re.Pattern[str]:
        """Finds what could match one name: <...> or the like, or a name without brackets."""

        def written(text: str) -> str:
            return re.escape(_escaped(text))

        bracketed = {name for name in self._ids if _BRACKETED.fullmatch(name)}
        brackets = sorted({(written(name[0]), written(name[-1])) for name in bracketed})
        spans = [f"{start}(?:(?!{start}).){{0,200}}?{end}" for start, end in brackets]
        others = sorted(self._ids.keys() - bracketed, key=len, reverse=True)
        choices = "|".join([*map(written, others), *spans]) or "(?!)"
        return re.compile(rf"(?<!\(\?)(?<!\(\?P)(?<!\\)(?:{choices})")  # not a group's name

    def _mark(self, subpattern: str) -> str:
        """MARK if it stands for special tokens, and an optional one if for other text too."""
        if subpattern not in self._marks:
            literal = _LITERAL.fullmatch(subpattern)
            if literal:
                names = [*self._ids.keys() & {re.sub(r"\\(.)", r"\1", subpattern)}]
            else:
                names = [*self._matching(subpattern)]
            self.named.update(self._ids[name] for name in names)
            optional = names and not literal and _matches_other_text(subpattern, names)
            self._marks[subpattern] = f"{MARK}?" if optional else MARK if names else ""
        return self._marks[subpattern]

    def _matching(self, subpattern: str) -> Iterator[str]:
        self._compiled += 1
        if self._compiled > _MAX_SUBPATTERNS:
            raise ValueError(
                f"has over {_MAX_SUBPATTERNS} different parts that could name special tokens"
            )
        matcher = _matcher(_terminal(subpattern))
        if not matcher.is_error():  # such as a part with an unclosed group
            for name in self._ids:
                data = [*name.encode(), _BYTES.eos_token]
                if matcher.validate_tokens(data) == len(data):
                    yield name


_BYTES = LLTokenizer("byte")


def _matches_other_text(subpattern: str, names: list[str]) -> bool:
    """A numbered name counts for its whole family: <a_1> for <a_999> and <z_1>."""

    def family(name: str) -> str:
        if not any(map(str.isdigit, name)):
            return _escaped(name)
        return _RUN.sub(lambda run: r"\d+" if run[0].isdigit() else r"\w+", _escaped(name))

    families = "|".join(sorted({*map(family, names)}))
    matcher = _matcher(f"{_terminal(subpattern)} & ~{_terminal(families)}")
    return any(matcher.compute_bitmask()[:32]) and not matcher.is_error()


def _matcher(terminal: str) -> LLMatcher:
    grammar = f'%llguidance {{"no_forcing": true}}\nstart: TEXT\nTEXT: {terminal}'
    return LLMatcher(_BYTES, grammar, log_level=0)


def _terminal(pattern: str) -> str:
    return f"/{regex_to_lark(pattern, 'd')}/"


def _escaped(text: str) -> str:
    return _SYNTAX.sub(r"\\\g<0>", text)
