"""/tokenize and /detokenize, with the fields that vLLM gives them."""

from typing import Any

from pydantic import Field

from gpt3dist.errors import Argument, ArgumentError
from gpt3dist.generation.chat import template_variables
from gpt3dist.generation.options import Options, check_options
from gpt3dist.server.bodies import Body, Json, without_nulls
from gpt3dist.server.model import ServedModel
from gpt3dist.server.openai_bodies import Message


class _Tokenize(Body):
    model: Any = None
    return_token_strs: bool = False


class _TokenizeText(_Tokenize):
    prompt: str
    add_special_tokens: bool = True


class _TokenizeChat(_Tokenize):
    messages: list[Message] = Field(min_length=1)
    add_generation_prompt: bool = True
    # Generation options, which have their own checks.
    allow_special_tokens: Any = None
    chat_template_kwargs: Any = None
    continue_final_message: Any = None
    reasoning_effort: Any = None
    tool_choice: Any = None
    tools: Any = None


class _Detokenize(Body):
    model: Any = None
    tokens: list[int]
    skip_special_tokens: bool = False


def tokenize(model: ServedModel, body: Json) -> Json:
    """A text longer than the context is fine, since a client may be measuring it."""
    tokenizer, given = model.tokenizer, without_nulls(body)
    request = (_TokenizeChat if "messages" in given else _TokenizeText).parse(given)
    if isinstance(request, _TokenizeText):
        tokens = tokenizer.encode(request.prompt, request.add_special_tokens)
    else:
        options = Options(**check_options({k: v for k, v in given.items() if hasattr(Options, k)}))
        tokens = tokenizer.encode_chat(
            [message.plain() for message in request.messages],
            add_generation_prompt=request.add_generation_prompt,
            allow_special_tokens=options.allow_special_tokens,
            continue_final_message=options.continue_final_message,
            variables=template_variables(options, tokenizer.chat_template),
        )
    labels = [*map(model.label, tokens)] if request.return_token_strs else None
    counts = {"count": len(tokens), "max_model_len": model.context}
    return counts | {"tokens": tokens, "token_strs": labels}


def detokenize(model: ServedModel, body: Json) -> Json:
    request, size = _Detokenize.parse(without_nulls(body)), model.tokenizer.vocab_size
    for token in (min(request.tokens, default=0), max(request.tokens, default=0)):
        if not 0 <= token < size:
            raise ArgumentError(Argument("tokens"), f" holds {token}, but there are {size} ids")
    return {"prompt": model.tokenizer.decode(request.tokens, request.skip_special_tokens)}
