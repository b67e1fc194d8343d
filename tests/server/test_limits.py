"""Guards, limits, and clients that leave or stall."""

import json
import logging
import random
import socket
import threading
from contextlib import closing

import openai
import pytest
from server.serving import JSON, held, served, until

from gpt3dist import Generator
from gpt3dist.server import Limits, listen

ROUTE = "/v1/completions"
LONG = {"prompt": "a", "max_tokens": 1000, "ignore_eos": True}


@pytest.mark.parametrize(
    ("method", "path", "body", "headers", "status"),
    [
        ("PUT", "/api", b"{", JSON, 400),
        ("PUT", "/api", b"[]", JSON, 400),
        ("PUT", "/api", b"\xff\xfe\xfd", JSON, 400),
        ("PUT", "/api", b"[" * 100_000, JSON, 400),
        ("PUT", "/api", b"", JSON | {"Content-Length": "99999999"}, 413),
        ("POST", "/api", b"{}", JSON, 405),
        ("GET", "/nothing", None, {}, 404),
        ("POST", ROUTE, b'{"prompt": "a"}', {"Content-Type": "text/plain"}, 415),
        ("POST", ROUTE, b'{"prompt": "a"}', JSON | {"Host": "page.example"}, 403),
        ("POST", ROUTE, b'\xef\xbb\xbf{"prompt": "a"}\r\n', JSON | {"Host": "localhost:1"}, 200),
    ],
    ids=range(10),
)
def test_bodies_and_headers(client, method, path, body, headers, status):
    found, reply = client.ask(method, path, body, headers)
    assert found == status and ("message" in reply) == (status != 200)


def test_odd_values_never_cause_a_server_error(client):
    values = [None, True, -1, 0, 2, 0.5, 1e308, 10**30, "", "a", "\ud800", [], [[]], [None], {}]
    values += [["a", [1]], [1, "a"], {"type": 1}, float("inf")]
    names = {
        "/api": "prompts tokens_to_generate logprobs temperature top_k top_p add_BOS beam_width",
        ROUTE: "prompt max_tokens logprobs echo n stop seed best_of stream_options response_format",
    }
    draw, statuses = random.Random(0), set()
    for _ in range(300):
        path = draw.choice(list(names))
        body = {"prompts": ["a"], "tokens_to_generate": 2} if path == "/api" else {"prompt": "a"}
        body |= {name: draw.choice(values) for name in draw.sample(names[path].split(), 2)}
        statuses.add(client.ask("PUT" if path == "/api" else "POST", path, body)[0])
    assert statuses == {200, 400}


def test_api_key(tiny):
    with served(tiny, api_key="sesame") as client:
        with client.openai("wrong") as api, pytest.raises(openai.AuthenticationError):
            api.models.list()
        with client.openai("sesame") as api:
            assert api.completions.create(model="", prompt="a").choices
        assert client.put(prompts=["a"])[0] == client.ask("GET", "/metrics")[0] == 401
        assert client.ask("GET", "/health")[0] == 200


def test_size_limits(tiny):
    with served(tiny, limits=Limits(max_body_bytes=100, max_reply_tokens=500)) as client:
        assert client.ask("PUT", "/api", iter([b" " * 60] * 3))[0] == 413  # of no stated length
        status, reply = client.complete(prompt="a", max_tokens=100, logprobs=5)
        assert status == 400 and "limit is 500" in reply["message"]
        assert client.complete(prompt="a", max_tokens=100)[0] == 200


@pytest.mark.parametrize("stream", [False, True])
def test_a_full_queue_refuses_and_a_departed_client_frees_it(tiny, stream):
    with served(tiny, limits=Limits(max_queue=4)) as client:
        with held(tiny):
            rows = tiny.stats().rows
            with closing(client.send("POST", ROUTE, LONG | {"n": 3, "stream": stream})):
                until(lambda: client.metric("prompt_tokens_total"))
                assert client.complete(prompt="a", n=2)[0] == 429
            until(lambda: client.metric("requests_total", route=ROUTE, status="499"))
        assert client.complete(prompt="b", n=4, max_tokens=1)[0] == 200
        assert tiny.stats().rows == rows + 1  # the abandoned request never ran
        assert client.metric("generated_tokens_total") == 4


def test_leaving_in_mid_stream_stops_the_work(chat_client, smollm):
    rows = smollm.stats().rows
    body = LONG | {"max_tokens": 150, "stream": True}
    with closing(chat_client.send("POST", ROUTE, body)) as connection:
        assert connection.getresponse().readline().startswith(b"data: ")
    until(lambda: not smollm.stats().running)
    assert smollm.stats().rows - rows < 150 and smollm.stats().pages_in_use == 0


def test_a_slow_submit_blocks_nobody_and_is_cancelled_if_its_client_leaves(tiny, monkeypatch):
    submit, entered, release, futures = tiny.submit, threading.Event(), threading.Event(), []

    def slow(prompts, **options):
        if "choices" not in options:
            return submit(prompts, **options)
        entered.set()
        release.wait()
        futures.extend(submit(prompts, **options))
        return futures

    monkeypatch.setattr(tiny, "submit", slow)
    with served(tiny) as client:
        with closing(client.send("POST", ROUTE, {"prompt": "a", "choices": ["b"]})):
            entered.wait()
            assert client.complete(prompt="a")[0] == 200
        until(lambda: not client.metric("sequences"))
        with held(tiny):
            release.set()
            until(lambda: futures and futures[0].cancelled())


@pytest.mark.parametrize("stream", [False, True])
def test_a_stalled_reader_holds_up_nobody_and_is_dropped(tiny, stream):
    listener = listen(port=0)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)
    body = json.dumps(LONG | {"max_tokens": 400, "logprobs": 100, "stream": stream})
    head = f"POST {ROUTE} HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
    with (
        served(tiny, listener, limits=Limits(stall_seconds=0.3)) as client,
        socket.socket() as idle,
    ):
        idle.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        idle.connect(("127.0.0.1", client.port))
        idle.sendall(f"{head}Content-Length: {len(body)}\r\n\r\n{body}".encode())
        assert client.complete(prompt="a")[0] == 200
        until(lambda: client.metric("requests_total", route=ROUTE, status="499"))
        assert client.metric("sequences") == 0
        assert client.ask("PUT", "/api", b"{", JSON | {"Content-Length": "9"})[0] == 408


def test_a_stopped_engine_shows_in_streams_and_health():
    with Generator("random:tiny", threads=1) as generator, served(generator) as client:
        assert client.ask("GET", "/health") == (200, {"status": "ok"})
        with client.openai() as api:
            with held(generator):
                stream = api.completions.create(model="", prompt="a", max_tokens=99, stream=True)
                threading.Thread(target=generator.close).start()
                until(lambda: generator.error)
            with pytest.raises(openai.APIError, match="closed"):
                list(stream)
        assert client.ask("GET", "/health")[0] == client.put(prompts=["a"])[0] == 503


@pytest.mark.parametrize("log_prompts", [False, True])
def test_prompts_are_logged_only_on_request(tiny, caplog, log_prompts):
    caplog.set_level(logging.DEBUG, "gpt3dist.server")
    with served(tiny, log_prompts=log_prompts) as client:
        client.put(prompts=["plain"], tokens_to_generate=1)
        client.put(prompts=["private"], tokens_to_generate=1, no_log=True)
    assert "PUT /api 200" in caplog.text
    assert ("plain" in caplog.text) == log_prompts and "private" not in caplog.text


def test_a_chat_without_max_tokens_is_judged_by_what_it_generates(smollm):
    body = {"messages": [{"role": "user", "content": "Count to 9."}], "logprobs": True, "n": 10}
    body |= {"top_logprobs": 10, "regex": "(7 ){12}", "temperature": 0}
    with served(smollm, limits=Limits(max_reply_tokens=5000)) as client:
        status, reply = client.ask("POST", "/v1/chat/completions", body)
        assert status == 200 and {c["finish_reason"] for c in reply["choices"]} == {"stop"}
        assert reply["usage"]["completion_tokens"] > smollm.stats().pages * 16 - 128
        status, reply = client.ask("POST", "/v1/chat/completions", body | {"top_logprobs": 100})
        assert status == 400 and "grew past the limit of 5,000" in reply["message"]
