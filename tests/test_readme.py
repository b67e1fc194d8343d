"""The README's samples run, and the manual's links lead somewhere."""

import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path
from urllib.parse import urlsplit

import pytest
from click.testing import CliRunner
from markdown_it import MarkdownIt
from server.serving import launched

from gpt3dist.cli import main

ROOT = Path(__file__).parents[1]
README = ROOT / "README.md"
TINY = "random:tiny"


def parsed(page):
    return MarkdownIt("commonmark").enable("table").parse(page.read_text(encoding="utf-8"))


def samples(language):
    return [token.content for token in parsed(README) if token.info == language]


def command(*start):
    """The arguments of the README's one command that starts so, with a tiny model."""
    lines = [shlex.split(line, comments=True) for line in "".join(samples("sh")).splitlines()]
    [words] = [line[len(start) :] for line in lines if tuple(line[: len(start)]) == start]
    return [*words, "--model", TINY, "--device", "cpu"]  # the last of a repeated flag counts


def run(name):
    result = CliRunner().invoke(main, [name, *command("gpt3dist", name)], catch_exceptions=False)
    assert result.exit_code == 0, result.stderr
    return result


def test_the_python_sample(capsys):
    [sample] = samples("python")
    names = {}
    exec(sample, names)
    assert len(names["beams"]) == 4
    assert len(capsys.readouterr().out.split()) > 10


def test_the_script_with_stdin_closed():
    script = [sys.executable, ROOT / "tools" / "generate.py"]
    flags = command("python", "tools/generate.py")
    result = subprocess.run([*script, *flags], preexec_fn=lambda: os.close(0), capture_output=True)
    assert result.returncode == 0, result.stderr
    assert result.stdout and b"(tp 8, native" in result.stderr


def test_generate():
    assert re.match(r"(?s)Once upon a time.+\n", run("generate").stdout)


def test_batch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("prompts.jsonl").write_text('{"id": "a", "prompt": "One"}\n{"id": "b", "prompt": "Two"}\n')
    run("batch")
    rows = Path("results.jsonl").read_bytes().splitlines()
    assert [json.loads(row)["id"] for row in rows] == ["a", "b"]


def test_serve():
    with launched(*command("gpt3dist", "serve")) as (_, client):
        assert client.complete(prompt="One", max_tokens=2)[0] == 200


def anchors(page):
    """As GitHub makes them."""
    tokens = parsed(page)
    titles = [tokens[i + 1].content for i, x in enumerate(tokens) if x.type == "heading_open"]
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


def links(page):
    inline = [child for token in parsed(page) for child in token.children or ()]
    targets = filter(None, (token.attrGet("href") or token.attrGet("src") for token in inline))
    return [link for link in map(urlsplit, targets) if not link.scheme]


@pytest.mark.parametrize("page", [README, *sorted(ROOT.glob("docs/*.md"))], ids=lambda x: x.name)
def test_links_resolve(page):
    for link in links(page):
        target = page.parent / link.path if link.path else page
        assert target.exists(), link.geturl()
        assert not link.fragment or link.fragment in anchors(target), link.geturl()


def test_the_readme_links_to_every_page():
    assert set(ROOT.glob("docs/*.md")) <= {ROOT / link.path for link in links(README)}
