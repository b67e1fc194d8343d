"""From what a caller passes as prompts to checked token ids."""

import numbers
from array import array
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeAlias

from gpt3dist.errors import Argument, ArgumentError
from gpt3dist.generation.sampling_params import ModelFacts
from gpt3dist.generation.step import ints
from gpt3dist.text import Tokenizer

# Text, token ids, or the messages of a conversation.
Prompt: TypeAlias = str | Sequence[int] | Sequence[Mapping[str, Any]]


def as_prompts(prompts: Any) -> list[Any]:
    """A list of prompts, from that or from a single one."""
    if isinstance(prompts, str):
        return [prompts]
    items = _items(prompts, "prompts must be a string or a list of prompts")
    return [items] if items and isinstance(items[0], (numbers.Number, Mapping)) else items


def as_prompt(prompt: Any) -> Any:
    """One prompt, from that or from a batch of one, such as a tensor of shape [1, length]."""
    prompts = as_prompts(prompt) or [[]]
    if len(prompts) > 1:
        raise ValueError(f"this takes one prompt, not {len(prompts)}; submit takes several")
    return prompts[0]


def encode_prompt(
    prompt: Any,
    facts: ModelFacts,
    *,
    room: int,
    chat: bool = False,
    allow_special_tokens: bool = False,
    scoring: bool = False,
) -> array:
    """The ids of a prompt that leaves `room` positions of the context free."""
    if not isinstance(prompt, str):
        prompt = _items(prompt, "a prompt must be a string, token ids or chat messages")
    elif chat:
        prompt = [{"role": "user", "content": prompt}]
    if isinstance(prompt, str):
        tokens = _tokenizer_for(facts, prompt).encode(prompt)
    elif prompt and isinstance(prompt[0], Mapping):
        # A finished conversation is scored as it is, without the header of one more reply.
        finished = isinstance(prompt[-1], Mapping) and prompt[-1].get("role") == "assistant"
        tokens = _tokenizer_for(facts, prompt).encode_chat(
            prompt,
            add_generation_prompt=not (scoring and finished),
            allow_special_tokens=allow_special_tokens,
        )
    elif chat:
        raise ArgumentError(Argument("chat"), " needs a string or messages, not token ids")
    else:
        tokens = prompt
    if len(tokens) + room > facts.max_positions:
        consequence = "leaves no room in" if room else "does not fit"
        raise ValueError(
            f"the prompt has {len(tokens)} tokens, which {consequence} the model's context of "
            f"{facts.max_positions}"
        )
    if not tokens:
        tokens = [token for token in (facts.bos_id, *facts.eos_ids) if token is not None][:1]
        if not tokens:
            raise ValueError("the prompt is empty, and the model has no token to start from")
    for kind in dict.fromkeys(map(type, tokens)):
        if kind is bool or not issubclass(kind, numbers.Integral):
            raise TypeError(f"a prompt's token ids must be integers, not {kind.__name__}")
    for token in (min(tokens), max(tokens)):
        if not 0 <= token < facts.vocab_size:
            raise ValueError(
                f"the prompt holds token id {token}, outside the vocabulary of {facts.vocab_size}"
            )
    return ints(tokens)


def _items(value: Any, complaint: str) -> list[Any]:
    value = value.tolist() if hasattr(value, "tolist") else value
    if not isinstance(value, Iterable) or isinstance(value, (bytes, Mapping, set)):
        raise TypeError(f"{complaint}, not {type(value).__name__}")
    return list(value)


def _tokenizer_for(facts: ModelFacts, prompt: str | list[Any]) -> Tokenizer:
    """Refuses a prompt that is plainly too long."""
    tokenizer = facts.need_tokenizer("a text prompt")
    try:
        size = len(prompt if isinstance(prompt, str) else str(prompt))
    except RecursionError:
        raise ValueError("the chat messages are nested too deeply") from None
    # Tokenizing is skipped only where it would be slow and could not succeed.
    if size > 1 << 15 and (fewest := size // tokenizer.max_piece_bytes) > facts.max_positions:
        raise ValueError(
            f"the prompt has at least {fewest} tokens, which is more than the model's context of "
            f"{facts.max_positions}"
        )
    return tokenizer
