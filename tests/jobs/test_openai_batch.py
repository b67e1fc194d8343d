"""OpenAI Batch files, with the replies checked by the openai package's own types."""

import json

import pytest
from jobs.sample_files import read_rows, write_rows
from openai.types import Completion
from openai.types.chat import ChatCompletion

from gpt3dist import Generator, run_job

MESSAGES = [{"role": "user", "content": "Name a colour."}]


@pytest.fixture(scope="module")
def chat_model():
    with Generator("HuggingFaceTB/SmolLM2-135M-Instruct", threads=1, device="cpu") as generator:
        yield generator


def request(custom_id, url, **body):
    return {"custom_id": custom_id, "method": "POST", "url": url, "body": {"model": "m", **body}}


def test_requests_get_openais_results_and_resume_to_the_same_bytes(chat_model, tmp_path):
    rows = [
        request("chat", "/v1/chat/completions", messages=MESSAGES, temperature=0, max_tokens=2),
        request("bad", "/v1/embeddings", input="a"),
        request("two", "/v1/completions", prompt=["a", "b c"], temperature=1, logprobs=1),
        request("echo", "/v1/completions", prompt="a b", echo=True, logprobs=0, max_tokens=0),
        request("worse", "/v1/completions", prompt="a", temperature=-1),
    ]
    source, out = write_rows(tmp_path / "batch.jsonl", rows), tmp_path / "out.jsonl"
    assert run_job(source, out, chat_model, max_new_tokens=1).failed == 2
    chat, bad, two, echo, worse = lines = read_rows(out)
    assert [line["custom_id"] for line in lines] == [row["custom_id"] for row in rows]
    assert all(line.keys() == {"id", "custom_id", "response", "error"} for line in lines)
    assert (chat["error"], chat["response"]["status_code"]) == (None, 200)
    reply = ChatCompletion.model_validate(chat["response"]["body"])
    [alone] = chat_model.generate(MESSAGES, temperature=0, max_new_tokens=2)
    assert (reply.choices[0].message.content, reply.usage.completion_tokens) == (alone.text, 2)
    assert Completion.model_validate(two["response"]["body"]).usage.completion_tokens == 2
    logprobs = echo["response"]["body"]["choices"][0]["logprobs"]["token_logprobs"]
    assert logprobs == [None, *chat_model.score("a b")[0].logprobs]
    assert bad["response"] is None and "/v1/chat/completions" in bad["error"]["message"]
    assert "temperature" in worse["error"]["message"]

    whole = out.read_bytes()
    out.write_bytes(b"".join(whole.splitlines(keepends=True)[:2]) + b'{"id": "ba')
    summary = run_job(source, out, chat_model, max_new_tokens=1)
    assert (summary.resumed, summary.failed, out.read_bytes()) == (2, 2, whole)


def test_a_column_of_messages_is_a_conversation(chat_model, tmp_path):
    rows = [{"messages": MESSAGES}, {"messages": json.dumps(MESSAGES)}, {"messages": str(MESSAGES)}]
    run_job(write_rows(tmp_path / "in.jsonl", rows), tmp_path / "out", chat_model, score=True)
    listed, as_json, as_python = read_rows(tmp_path / "out")
    assert listed["completions"] == as_json["completions"]
    assert listed["completions"][0]["tokens"] == chat_model.encode(MESSAGES)
    assert "JSON list" in as_python["error"]
