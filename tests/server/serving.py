"""Servers on loopback for the tests: on a thread, or as the real command."""

import asyncio
import http.client
import json
import re
import subprocess
import sys
import threading
import time
from contextlib import closing, contextmanager

import openai
from aiohttp import web
from prometheus_client.parser import text_string_to_metric_families

from gpt3dist.server import create_app, listen

JSON = {"Content-Type": "application/json"}


class Client:
    def __init__(self, port):
        self.port, self.url = port, f"http://127.0.0.1:{port}"

    def openai(self, key="none"):
        return openai.OpenAI(base_url=f"{self.url}/v1", api_key=key, max_retries=0)

    def send(self, method, path, body=None, headers=JSON):
        """The connection, with its reply still unread."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=60)
        connection.request(method, path, json.dumps(body) if type(body) is dict else body, headers)
        return connection

    def ask(self, method, path, body=None, headers=JSON):
        with closing(self.send(method, path, body, headers)) as connection:
            reply = connection.getresponse()
            return reply.status, json.load(reply)

    def put(self, **body):
        return self.ask("PUT", "/api", body)

    def complete(self, **body):
        return self.ask("POST", "/v1/completions", body)

    def metric(self, name, **labels):
        with closing(self.send("GET", "/metrics")) as connection:
            families = text_string_to_metric_families(connection.getresponse().read().decode())
        samples = (sample for family in families for sample in family.samples)
        return sum(s.value for s in samples if (s.name, s.labels) == (f"gpt3dist_{name}", labels))


def until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.005)


@contextmanager
def served(generator, listener=None, **options):
    listener, loop = listener or listen(port=0), asyncio.new_event_loop()

    async def start():
        app = create_app(generator, **options)
        runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=0.1)
        await runner.setup()
        await web.SockSite(runner, listener).start()
        return runner

    runner = loop.run_until_complete(start())
    thread = threading.Thread(target=loop.run_forever, daemon=True)
    thread.start()
    try:
        yield Client(listener.getsockname()[1])
    finally:
        asyncio.run_coroutine_threadsafe(runner.cleanup(), loop).result()
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()


@contextmanager
def held(generator):
    """The engine takes no step inside the block, so requests stay where they are."""
    reached, release = threading.Event(), threading.Event()
    generator.submit("x", max_new_tokens=1, on_chunk=lambda *_: (reached.set(), release.wait()))
    reached.wait()
    try:
        yield
    finally:
        release.set()


def command(*flags):
    return [sys.executable, "-c", "from gpt3dist.cli import main; main()", "serve", *flags]


@contextmanager
def launched(*flags, env=None):
    arguments = command("--port", "0", *flags)
    with subprocess.Popen(arguments, stderr=subprocess.PIPE, text=True, env=env) as process:
        try:
            lines = []
            for line in process.stderr:
                if found := re.search(r"serving .* on http://127\.0\.0\.1:(\d+)", line):
                    break
                lines.append(line)
            else:
                raise AssertionError("".join(lines))
            yield process, Client(int(found[1]))
        finally:
            process.kill()
