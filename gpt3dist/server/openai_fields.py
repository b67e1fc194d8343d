"""From the fields that OpenAI's two routes share to generation options."""

from typing import Any

from gpt3dist.generation.options import check_options

# They cannot change the result. One model is served, whatever name a client has for it.
_IGNORED = {
    "metadata",
    "model",
    "parallel_tool_calls",
    "prediction",
    "prompt_cache_key",
    "prompt_cache_options",
    "prompt_cache_retention",
    "safety_identifier",
    "service_tier",
    "store",
    "user",
}
# Not implemented, and so accepted only with the values that ask for nothing.
_IDLE: dict[str, tuple[Any, ...]] = {
    "audio": (),
    "function_call": ("none", "auto"),
    "functions": ([],),
    "modalities": (["text"],),
    "moderation": (),
    "reasoning_effort": ("none",),
    "suffix": ("",),
    "tool_choice": ("none", "auto"),
    "tools": ([],),
    "verbosity": ("medium",),
    "web_search_options": (),
}


def shared_options(fields: dict[str, Any]) -> dict[str, Any]:
    """`fields` are those that the route has not taken. Our options go by their own names."""
    options = {}
    for name, value in fields.items():
        if name in _IDLE:
            if value not in _IDLE[name]:
                raise ValueError(f"{name} is not supported; leave it out")
        elif name not in _IGNORED:
            options[name] = value
    if "chat" in options:
        raise ValueError("chat is not a field; /v1/chat/completions applies the template")
    if options.pop("best_of", None) not in (None, 1, options.get("n")):
        raise ValueError("best_of is not supported; beam_width searches for likely texts")
    if (schema := _schema(options.pop("response_format", {"type": "text"}))) is not None:
        if "json_schema" in options:
            raise ValueError("give response_format or json_schema, not both")
        options["json_schema"] = schema
    if options.get("top_p") == 0:  # allowed there, and it leaves the likeliest token
        options["top_p"] = 1e-9
    return check_options(options)


def _schema(response_format: Any) -> dict[str, Any] | None:
    match response_format:
        case {"type": "text"}:
            return None
        case {"type": "json_object"}:
            return {"type": "object"}
        case {"type": "json_schema", "json_schema": {"schema": dict(schema)}}:
            return schema
    raise ValueError(
        'response_format must have the type "text", "json_object" or "json_schema", '
        'the last with "json_schema": {"schema": {...}}'
    )


def plain_messages(messages: Any) -> list[dict[str, Any]]:
    """As chat templates expect them: each content is one string."""
    if not (messages and isinstance(messages, list)):
        raise ValueError("messages must be a list of one or more messages")
    plain = []
    for index, message in enumerate(messages):
        match message:
            case {"role": str(role), "content": str() | list() as content} if not (
                message.get("tool_calls") or message.get("function_call")
            ):
                text = content if isinstance(content, str) else "\n".join(map(_text, content))
                role = "system" if role == "developer" else role
                plain.append(message | {"role": role, "content": text})
            case _:
                raise ValueError(f"messages[{index}] must have a role, content and no tool calls")
    return plain


def _text(part: Any) -> str:
    match part:
        case {"type": "text", "text": str(text)}:
            return text
    raise ValueError('the parts of a message\'s content must have the type "text"')
