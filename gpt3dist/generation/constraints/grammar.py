"""Regular expressions, JSON schemas and tool calls, matched by llguidance."""

import re
import weakref
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper, regex_to_lark
from numpy.typing import NDArray

from gpt3dist.errors import Argument, ArgumentError
from gpt3dist.generation.constraints import compile_check
from gpt3dist.generation.constraints.reply import reply_rules
from gpt3dist.generation.constraints.schema import schema_rule
from gpt3dist.generation.constraints.special import MARK, MARK_BYTE, SpecialNames
from gpt3dist.generation.constraints.state import Constraint
from gpt3dist.text.markers import ReplyFormat
from gpt3dist.text.tokenizer import Tokenizer, utf8

MAX_SOURCE_BYTES = {"regex": 2**16, "json_schema": 2**18, "tools": 2**18}
# Measured with llguidance 1.9: 2 KB for a plain pattern, 160 KB for an object of ten strings, and
# 500 KB for a pattern with \w.
_MATCHER_BYTES, _MATCHER_BYTES_A_CHARACTER = 2**18, 2**9

_vocabularies: weakref.WeakKeyDictionary[Tokenizer, LLTokenizer] = weakref.WeakKeyDictionary()


class _Vocabulary:
    """A tokenizer as llguidance wants it. The end token is an extra id that is never sampled,
    so that one copy serves any end ids."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokens = [*tokenizer.pieces, b"<end>"]
        for token, name in tokenizer.special_tokens.items():
            self.tokens[token] = (MARK + name).encode()
        self.eos_token_id = tokenizer.vocab_size
        self.bos_token_id = None
        self.special_token_ids = [self.eos_token_id]

    def __call__(self, data: bytes) -> list[int]:
        raise RuntimeError("llguidance tokenizes only to force text, which is turned off")


@dataclass(frozen=True, eq=False)
class _Grammar(Constraint):
    matcher: LLMatcher  # never advanced: `advance` works on a copy
    option: str
    vocabulary: NDArray[np.int32]  # masks: the ids that spell text,
    ends: NDArray[np.int32]  # and those that end it
    nbytes: int = 0

    def advance(self, token: int) -> Constraint:
        if not (
            0 <= token < 32 * len(self._mask) and self._mask.item(token // 32) >> token % 32 & 1
        ):
            raise ValueError(f"Token {token} does not continue the {self.option}")
        if self.ends.item(token // 32) >> token % 32 & 1:
            return self
        matcher = self.matcher.deep_copy()
        matcher.consume_token(token)
        state = _Grammar(matcher, self.option, self.vocabulary, self.ends)
        state.mask()  # fails here, for one request, and not while a shared step is being planned
        return state

    def mask(self) -> NDArray[np.int32]:
        return self._mask

    @cached_property
    def _mask(self) -> NDArray[np.int32]:
        complete = self.matcher.is_accepting()
        words = np.frombuffer(self.matcher.compute_bitmask(), np.int32)[: len(self.vocabulary)]
        if self.matcher.is_error():
            raise ArgumentError(
                Argument(self.option), f" cannot be matched: {_cause(self.matcher.get_error())}"
            )
        mask = self.ends.copy() if complete else np.zeros_like(self.ends)
        mask[: len(words)] |= words & self.vocabulary[: len(words)]
        if not mask.any():
            raise ArgumentError(
                Argument(self.option), " needs an end token or one that the model lacks"
            )
        mask.flags.writeable = False
        return mask


def compile_grammar(
    tokenizer: Tokenizer,
    vocab_size: int,
    end_ids: tuple[int, ...],
    option: str,
    source: str | ReplyFormat,
) -> Constraint:
    """`source` is the text of `option`, "regex" or "json_schema", or a whole reply's format."""
    texts = (
        [source]
        if isinstance(source, str)
        else [source.json_schema or "", *(tool.parameters for tool in source.tools)]
    )
    if (length := len(utf8("".join(texts), option))) > (most := MAX_SOURCE_BYTES[option]):
        raise ArgumentError(Argument(option), f" is longer than the limit of {most:,} bytes")
    special = tokenizer.special_tokens
    names = SpecialNames({t: n for t, n in special.items() if t < vocab_size and t not in end_ids})
    # Marking compiles parts of the source in this process, so the whole is tried first.
    _checked_grammar(option, source, None)
    grammar = _checked_grammar(option, source, names)
    if tokenizer not in _vocabularies:
        _vocabularies[tokenizer] = LLTokenizer(TokenizerWrapper(_Vocabulary(tokenizer)))
    limits = LLParserLimits(verbose_errors=False, precompute_large_lexemes=False)
    matcher = LLMatcher(_vocabularies[tokenizer], grammar, log_level=0, limits=limits)

    bits = np.zeros((2, -(-vocab_size // 32) * 32), bool)  # text, ends
    bits[0, : min(vocab_size, tokenizer.vocab_size)] = True
    bits[0, [token for token in special if token < vocab_size]] = False
    if names.named:
        pieces = tokenizer.pieces[:vocab_size]
        bits[0, [token for token, piece in enumerate(pieces) if MARK_BYTE in piece]] = False
        bits[0, [*names.named]] = True
    bits[:, end_ids] = [[False], [True]]
    text, ends = np.packbits(bits, 1, bitorder="little").view(np.int32)
    size = _MATCHER_BYTES + _MATCHER_BYTES_A_CHARACTER * length + 3 * text.nbytes
    start = _Grammar(matcher, option, text, ends, size)
    start.mask()  # reports a bad source now, and leaves nothing for threads to race over
    return start


def _checked_grammar(option: str, source: str | ReplyFormat, names: SpecialNames | None) -> str:
    try:
        if not isinstance(source, str):
            rule = reply_rules(source, names)
        elif option == "regex":
            rule = f"/{regex_to_lark(names.mark_pattern(source) if names else source, 'd')}/"
        else:
            rule = schema_rule(source, names)
    except RecursionError:
        raise ArgumentError(Argument(option), " is nested too deeply") from None
    except ArithmeticError:
        raise ArgumentError(Argument(option), " has a number that is too large") from None
    except TypeError as error:  # from reading a tool's parameters one by one
        raise ArgumentError(Argument(option), f" has a malformed schema: {error}") from error
    except ValueError as error:
        raise ArgumentError(Argument(option), f" {error}") from error
    # Forcing spells out all the text that a grammar dictates, however long: a{999999999}.
    grammar = f'%llguidance {{"no_forcing": true}}\nstart: {rule}'
    if not compile_check.passes(grammar):
        raise ArgumentError(
            Argument(option),
            " is too complex: it nests too deeply or takes more than "
            f"{compile_check.CPU_SECONDS} s to compile",
        )
    return grammar


def _cause(report: str) -> str:
    """llguidance's report on one line, without its listing of the grammar around the source."""
    if "recursion limit exceeded" in report:
        return "it is nested too deeply"
    if "oneOf constraints are not supported" in report:
        return (
            'a value might fit two branches of a "oneOf"; use "anyOf", '
            'or tell them apart by a required "const"'
        )
    if found := re.search(r"Unimplemented keys: \[(.*?)\]", report):
        remedy = ", so use a list in place of a set" if "uniqueItems" in found[1] else ""
        return f"{found[1]} cannot be enforced token by token{remedy}"
    report = re.sub(r"^at \d+\(\d+\): |\n +1 \| .*|<non-verbose/>", "", report, flags=re.DOTALL)
    report = report.replace("NoExtensionBias", "no text that the tokenizer can spell fits it")
    report = " ".join(report.split())
    return report if len(report) <= 400 else f"{report[:200]} ... {report[-200:]}"
