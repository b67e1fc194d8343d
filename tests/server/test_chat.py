"""Tools, reasoning and /v1/responses with the openai client, and the routes of the tokenizer."""

import json
import random
from typing import Literal

import openai
import pydantic
import pytest
from conftest import SMOLLM, TINY
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from openai.types.responses import ResponseOutputItem
from server.serving import served

from gpt3dist import Generator
from gpt3dist.text import byte_tokenizer


class Weather(pydantic.BaseModel):
    city: Literal["Paris", "Rome"]


QUESTION = [{"role": "user", "content": "Is it raining in Rome?"}]
TOOL = openai.pydantic_function_tool(Weather, name="weather")
FLAT_TOOL = {"type": "function", **TOOL["function"]}
GREEDY = {"model": SMOLLM, "temperature": 0}


@pytest.fixture(scope="module")
def api(chat_client):
    with chat_client.openai() as api:
        yield api


@pytest.fixture(scope="module")
def reasoner(tmp_path_factory):
    """A random model whose template opens the reasoning, and that a bias can lead out of it."""
    byte_tokenizer().save(folder := tmp_path_factory.mktemp("reasoner"))
    template = "{# <tool_call> #}{{ tools }}{{ messages | tojson }}{{ m.tool_calls if m }}<think>"
    (folder / "chat_template.jinja").write_text(template)
    config = json.loads((folder / "tokenizer.json").read_text())
    config["model"]["vocab"]["</think>"] = config["model"]["vocab"].pop("~")
    (folder / "tokenizer.json").write_text(json.dumps(config))
    with (
        Generator(TINY, tokenizer=folder, threads=1, kv_memory="64MiB") as generator,
        served(generator) as client,
        client.openai() as api,
    ):
        yield api


THINKS = {"seed": 2, "logit_bias": {ord("~"): 4}, "top_p": 0.9}


def test_a_chat_s_tool_round_trip(api, smollm):
    asked = GREEDY | {"messages": QUESTION, "tools": [TOOL], "tool_choice": "required"}
    raw = api.chat.completions.with_raw_response.create(**asked).http_response.json()
    [choice] = ChatCompletion.model_validate(raw).choices
    [call] = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.content) == ("tool_calls", None)
    assert Weather.model_validate_json(call.function.arguments).city == "Rome"

    with api.chat.completions.stream(**asked) as stream:
        chunks = [event.chunk for event in stream if event.type == "chunk"]
        [streamed] = stream.get_final_completion().choices
    assert all(ChatCompletionChunk.model_validate(chunk.to_dict()) for chunk in chunks)
    assert streamed.finish_reason == "tool_calls" and streamed.message.tool_calls[0].id == call.id
    assert streamed.message.tool_calls[0].function.parsed_arguments == Weather(city="Rome")

    snow = "It is snowing in Rome."
    result = {"role": "tool", "tool_call_id": call.id, "content": snow}
    history = [*QUESTION, choice.message, result]
    answer = api.chat.completions.create(messages=history, max_tokens=12, **GREEDY)
    written = f'{{"name": "weather", "arguments": {call.function.arguments}}}'
    plain = [
        *QUESTION,
        {"role": "assistant", "content": written},
        {"role": "user", "content": f"The function returned: {snow}\n\nAnswer in plain words."},
    ]
    [expected] = smollm.generate(plain, temperature=0, max_new_tokens=12)
    assert answer.choices[0].message.content == expected.text
    assert answer.usage.prompt_tokens == len(smollm.encode(plain))

    with pytest.raises(openai.BadRequestError, match="required") as caught:
        api.chat.completions.create(**asked | {"tool_choice": "auto"})
    assert caught.value.param == "tool_choice"


def test_a_response_s_tool_round_trip(api):
    choice = {"type": "function", "name": "weather"}
    first = api.responses.create(input=QUESTION, tools=[FLAT_TOOL], tool_choice=choice, **GREEDY)
    [call] = first.output
    assert (call.name, json.loads(call.arguments)) == ("weather", {"city": "Rome"})
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "Snow."}
    second = api.responses.create(input=[*QUESTION, call, result], max_output_tokens=3, **GREEDY)

    function = {"name": call.name, "arguments": call.arguments}
    called = {"role": "assistant", "tool_calls": [{"id": call.call_id, "function": function}]}
    history = [*QUESTION, called, {"role": "tool", "content": "Snow."}]
    chat = api.chat.completions.create(messages=history, max_tokens=3, **GREEDY)
    assert second.output_text == chat.choices[0].message.content
    assert second.usage.total_tokens == chat.usage.total_tokens
    assert (second.status, second.incomplete_details.reason) == ("incomplete", "max_output_tokens")


def test_reasoning_comes_apart_from_an_answer_in_a_schema(reasoner):
    asked = {"model": "", "messages": QUESTION, "extra_body": THINKS}
    message = reasoner.chat.completions.parse(response_format=Weather, **asked).choices[0].message
    assert message.parsed and message.reasoning and message.reasoning_content == message.reasoning
    with reasoner.chat.completions.stream(response_format=Weather, **asked) as stream:
        streamed = stream.get_final_completion().choices[0].message
    assert (streamed.reasoning, streamed.content) == (message.reasoning, message.content)


@pytest.mark.parametrize(
    ("fields", "kind"),
    [
        ({"text_format": Weather}, "message"),
        (
            {"tools": [FLAT_TOOL], "tool_choice": {"type": "function", "name": "weather"}},
            "function_call",
        ),
    ],
)
def test_a_streamed_response_adds_up_to_the_whole(reasoner, fields, kind):
    def content(response):
        items = [item.to_dict(warnings=False) for item in response.output]
        assert pydantic.TypeAdapter(list[ResponseOutputItem]).validate_python(items)
        return [item | {"id": None} for item in items], response.usage, response.status

    asked = {"model": "", "input": "Rain?", "instructions": "Hm.", "extra_body": THINKS} | fields
    whole = reasoner.responses.parse(**asked)
    with reasoner.responses.stream(**asked) as stream:
        events = [*stream]
        assert content(stream.get_final_response()) == content(whole)
    assert [item.type for item in whole.output[:2]] == ["reasoning", kind]
    assert [event.sequence_number for event in events] == [*range(len(events))]
    for index, item in enumerate(whole.output):
        deltas = [e.delta for e in events if e.type.endswith("delta") and e.output_index == index]
        assert "".join(deltas) == (getattr(item, "arguments", None) or item.content[0].text)


CHAT, RESPONSES = "/v1/chat/completions", "/v1/responses"
SET = {"type": "json_schema", "json_schema": {"schema": {"type": "array", "uniqueItems": True}}}


@pytest.mark.parametrize(
    ("path", "fields", "param", "code"),
    [
        (CHAT, {"messages": None}, "messages", "missing_required_parameter"),
        (CHAT, {"messages": [{"content": ""}]}, "messages[0].role", "missing_required_parameter"),
        (
            CHAT,
            {"messages": [{"role": "user", "content": 1}]},
            "messages[0].content",
            "invalid_type",
        ),
        (CHAT, {"messages": QUESTION * 900}, "messages", "context_length_exceeded"),
        (CHAT, {"max_tokens": 0}, "max_tokens", "invalid_value"),
        (CHAT, {"top_k": "1"}, "top_k", "invalid_type"),
        (CHAT, {"temprature": 1}, "temprature", "unknown_parameter"),
        (CHAT, {"audio": {}}, "audio", "unsupported_parameter"),
        (CHAT, {"reasoning_effort": "high"}, "reasoning_effort", "invalid_value"),
        (CHAT, {"response_format": SET}, "response_format", "invalid_value"),
        (RESPONSES, {"previous_response_id": "a"}, "previous_response_id", "unsupported_parameter"),
        (RESPONSES, {"tools": [{"type": "web_search"}]}, "tools[0].type", "invalid_value"),
        (RESPONSES, {"input": [{"type": "item_reference"}]}, "input[0]", "invalid_value"),
        (RESPONSES, {"reasoning": {"effort": "low"}}, "reasoning.effort", "invalid_value"),
        ("/detokenize", {"tokens": [10**6]}, "tokens", "invalid_value"),
    ],
    ids=range(15),
)
def test_an_error_has_its_param_and_code(chat_client, path, fields, param, code):
    usual = {CHAT: {"messages": QUESTION}, RESPONSES: {"input": "Hi"}}.get(path, {})
    status, reply = chat_client.ask("POST", path, usual | fields)
    assert (status, reply["error"]["param"], reply["error"]["code"]) == (400, param, code)


def test_odd_values_anywhere_in_a_body_never_cause_a_server_error(chat_client):
    call = {"id": "a", "function": {"name": "weather", "arguments": "{}"}}
    history = [*QUESTION, {"role": "assistant", "tool_calls": [call]}]
    history += [{"role": "tool", "tool_call_id": "a", "content": [{"type": "text", "text": "x"}]}]
    items = [*QUESTION, {"type": "function_call", "call_id": "a", **call["function"]}]
    items += [{"type": "function_call_output", "call_id": "a", "output": "x"}]
    tool = {"type": "function", "function": {"name": "weather", "description": "Rain?"}}
    chat = {"messages": history, "tools": [tool], "tool_choice": tool, "chat_template_kwargs": {}}
    bodies = {
        CHAT: chat | {"max_tokens": 1},
        "/tokenize": chat,
        RESPONSES: {"input": items, "text": {"format": {"type": "text"}}, "max_output_tokens": 1},
    }
    values = [None, True, -1, 0.5, "", "\ud800", [], [[]], [None], {}, {"type": []}, float("nan")]
    rng, statuses = random.Random(0), set()
    for _ in range(150):
        path = rng.choice([*bodies])
        node = body = json.loads(json.dumps(bodies[path]))
        key = rng.choice([name for name in body if not name.startswith("max_")])
        while isinstance(node[key], list | dict) and node[key] and rng.random() < 0.8:
            node = node[key]
            key = rng.choice([*node] if isinstance(node, dict) else range(len(node)))
        node[key] = rng.choice(values)
        statuses.add(chat_client.ask("POST", path, body)[0])
    assert statuses == {200, 400}


def test_tokenize_and_detokenize(chat_client, smollm):
    def post(path, **body):
        return chat_client.ask("POST", path, body)[1]

    text = "潮水<|im_end|> é" * 2000  # more than the context
    found = post("/tokenize", prompt=text, return_token_strs=True)
    assert found["count"] == len(found["token_strs"]) > found["max_model_len"] == 8192
    assert post("/detokenize", tokens=found["tokens"]) == {"prompt": text}
    options = {"tools": [TOOL], "tool_choice": "required"}
    chat = post("/tokenize", messages=QUESTION, **options)
    assert chat["tokens"] == smollm.encode(QUESTION, **options)
