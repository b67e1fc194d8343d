"""The real command."""

import json
import os
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import psutil
import pytest
from server.serving import JSON, Client, command, held, launched, until

from gpt3dist.server import Limits, listen, serve

TINY = "--model", "random:tiny", "--threads", "1"
BODY = {"prompt": "a", "max_tokens": 200, "ignore_eos": True}


def test_sigterm_drains():
    keyed = JSON | {"Authorization": "Bearer sesame"}
    with launched(*TINY, env=os.environ | {"GPT3DIST_API_KEY": "sesame"}) as (process, client):
        assert client.complete(**BODY)[0] == 401
        # Its body is held back, so this request is certainly under way when the signal comes.
        body = json.dumps(BODY).encode()
        headers = keyed | {"Content-Length": len(body), "Expect": "100-continue"}
        with closing(client.send("POST", "/v1/completions", b"", headers)) as connection:
            assert b"100 Continue" in connection.sock.recv(100)
            process.send_signal(signal.SIGTERM)
            until(lambda: client.ask("GET", "/health")[0] == 503)
            assert client.ask("POST", "/v1/completions", BODY, keyed)[0] == 503
            connection.send(body)
            assert json.load(connection.getresponse())["usage"]["completion_tokens"] == 200
        assert process.wait() == 0 and "Traceback" not in process.stderr.read()


@pytest.mark.parametrize(("signals", "seconds"), [(2, 1000), (1, 0.1)])
def test_a_second_signal_or_the_deadline_ends_the_drain(tiny, signals, seconds):
    listener, handler = listen(port=0), signal.getsignal(signal.SIGINT)
    client = Client(listener.getsockname()[1])

    def interrupt():
        with closing(client.send("POST", "/v1/completions", BODY)) as connection:
            until(lambda: client.metric("prompt_tokens_total"))
            os.kill(os.getpid(), signal.SIGINT)
            if signals == 2:
                until(lambda: client.ask("GET", "/health")[0] == 503)
                os.kill(os.getpid(), signal.SIGINT)
            connection.getresponse()

    with held(tiny), ThreadPoolExecutor() as pool:
        interrupted = pool.submit(interrupt)
        serve(tiny, listener=listener, limits=Limits(drain_seconds=seconds))
    assert isinstance(interrupted.exception(), ConnectionError)
    assert signal.getsignal(signal.SIGINT) is handler


def test_a_dead_rank_ends_the_process():
    with launched(*TINY, "--tp", "2") as (process, client):
        assert client.complete(**BODY)[0] == 200
        [supervisor] = psutil.Process(process.pid).children()
        [rank] = supervisor.children()
        rank.kill()
        assert process.wait() > 0
        log = process.stderr.read()
        assert "rank 1 was killed" in log and "Traceback" not in log


@pytest.mark.parametrize(
    ("env", "named"), [({}, "--port"), ({"GPT3DIST_API_KEY": ""}, "key is empty")]
)
def test_mistakes_are_found_before_the_model_is_looked_for(tmp_path, env, named):
    with listen(port=0) as busy:
        flags = "--model", str(tmp_path / "missing"), "--port", str(busy.getsockname()[1])
        done = subprocess.run(command(*flags), capture_output=True, text=True, env=os.environ | env)
    assert done.returncode > 0 and named in done.stderr and "Traceback" not in done.stderr
