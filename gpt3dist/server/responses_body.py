"""The body of OpenAI's /v1/responses, and the chat that it stands for."""

from typing import Annotated, Any, Literal

from pydantic import Discriminator, Field, Tag

from gpt3dist.server.bodies import Body, Json, OpenBody, Unsupported, unsupported
from gpt3dist.server.model import ServedModel
from gpt3dist.server.openai_bodies import NamedSchema, OpenAIBody, TextFormat


class Part(OpenBody):
    type: Literal["input_text", "output_text", "reasoning_text"]
    text: str


class MessageItem(OpenBody):
    role: str
    content: str | list[Part]


class ReasoningItem(OpenBody):
    content: list[Part] | None = None


class CallItem(OpenBody):
    call_id: str
    name: str
    arguments: str


class ResultItem(OpenBody):
    call_id: str
    output: str | list[Part]


Item = Annotated[
    Annotated[MessageItem, Tag("message")]
    | Annotated[ReasoningItem, Tag("reasoning")]
    | Annotated[CallItem, Tag("function_call")]
    | Annotated[ResultItem, Tag("function_call_output")],
    Discriminator(
        lambda item: str(item.get("type") or "message") if isinstance(item, dict) else None,
        custom_error_type="item",
        custom_error_message="the type must be message, reasoning, function_call or its output",
    ),
]


class Function(OpenBody):
    type: Literal["function"]
    name: str
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None

    def nested(self) -> Json:
        """As chat completions have it."""
        fields = {name: getattr(self, name) for name in Function.model_fields if name != "type"}
        return {"type": "function", "function": {k: v for k, v in fields.items() if v is not None}}


class SchemaFormat(NamedSchema):
    type: Literal["json_schema"]

    def as_schema(self) -> Json:
        return self.content


class Text(Body):
    format: TextFormat | SchemaFormat | None = Field(default=None, discriminator="type")
    verbosity: Annotated[Any, unsupported("medium")] = None


class Reasoning(Body):
    effort: str | None = None
    summary: Any = None  # the reasoning itself is returned
    generate_summary: Any = None


class ResponsesBody(OpenAIBody):
    input: str | Annotated[list[Item], Field(min_length=1)]
    instructions: str | None = None
    max_output_tokens: int | None = Field(None, ge=1)
    tools: list[Function] = Field(default_factory=list)
    tool_choice: Literal["auto", "none", "required"] | Function = "auto"
    text: Text = Field(default_factory=Text)
    reasoning: Reasoning = Field(default_factory=Reasoning)
    include: Annotated[Any, unsupported([], ["reasoning.encrypted_content"])] = None
    truncation: Annotated[Any, unsupported("disabled")] = None
    # Nothing is stored between requests.
    background: Annotated[Any, unsupported(False)] = None
    conversation: Unsupported = None
    previous_response_id: Unsupported = None
    prompt: Unsupported = None
    # Options that a response has no place for, or another name for.
    n: Annotated[Any, unsupported(1)] = None
    logprobs: Annotated[Any, unsupported(False)] = None
    top_logprobs: Annotated[Any, unsupported(0)] = None
    max_new_tokens: Unsupported = None

    def options(self, model: ServedModel) -> Json:
        choice, format = self.tool_choice, self.text.format
        return self.checked_options(
            model,
            "text.format",
            format.as_schema() if format else None,
            tools=[tool.nested() for tool in self.tools],
            tool_choice=choice if isinstance(choice, str) else choice.nested(),
            reasoning_effort=self.reasoning.effort,
        )

    def messages(self) -> list[Json]:
        """Adjacent reasoning, text and calls of the assistant's make one message."""
        items = self.input
        if isinstance(items, str):
            items = [MessageItem(role="user", content=items)]
        messages: list[Json] = []
        if self.instructions:
            messages.append({"role": "system", "content": self.instructions})

        def assistant(*unset: str) -> Json:
            last = messages[-1] if messages else {}
            if last.get("role") != "assistant" or any(map(last.get, unset)):
                messages.append({"role": "assistant", "content": ""})
            return messages[-1]

        for item in items:
            match item:
                case ReasoningItem(content=[_, *_] as parts):
                    assistant("reasoning", "content", "tool_calls")["reasoning"] = _text(parts)
                case MessageItem(role="assistant"):
                    assistant("content")["content"] = _text(item.content)
                case MessageItem():
                    role = "system" if item.role == "developer" else item.role
                    messages.append({"role": role, "content": _text(item.content)})
                case CallItem():
                    function = {"name": item.name, "arguments": item.arguments}
                    call = {"id": item.call_id, "type": "function", "function": function}
                    assistant().setdefault("tool_calls", []).append(call)
                case ResultItem():
                    result = {"tool_call_id": item.call_id, "content": _text(item.output)}
                    messages.append({"role": "tool", **result})
        return messages


def _text(content: str | list[Part]) -> str:
    return content if isinstance(content, str) else "\n".join(part.text for part in content)
