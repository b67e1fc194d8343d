"""The race tool, without any peer installed."""

import importlib
import json
import runpy
from pathlib import Path
from types import SimpleNamespace

import pytest
from click.testing import CliRunner

from gpt3dist.bench import limits

TOOLS = Path(__file__).parents[2] / "tools"


@pytest.fixture
def tool(monkeypatch):
    monkeypatch.syspath_prepend(TOOLS)
    monkeypatch.setattr(limits, "BUFFER_BYTES", 4 << 20)
    monkeypatch.setattr(limits, "TRIALS", 1)
    entrant = importlib.import_module("peers.entrant")
    monkeypatch.setattr(entrant, "REST_SECONDS", 0)
    main = runpy.run_path(str(TOOLS / "benchmark.py"))["main"]
    return SimpleNamespace(
        run=lambda *arguments: CliRunner().invoke(main, list(map(str, arguments))),
        entrant=entrant,
        race=importlib.import_module("peers.race"),
        standings=importlib.import_module("peers.standings"),
    )


def test_a_real_worker_is_timed_and_its_results_show_again(tool, tmp_path):
    saved = tmp_path / "race.json"
    places = "--peers", tmp_path, "--json", saved, "--threads", 1
    choice = "--engines", "gpt3dist", "--only", "sample,beam-job"
    raced = tool.run("--race", "random:tiny", "float32", *choice, *places)
    assert raced.exit_code == 0, raced.output
    [race] = json.loads(saved.read_text())["races"]
    assert [len(row["cells"][0]["runs"]) for row in race["rows"].values()] == [5, 5]
    assert tool.run("--show", saved).stdout == raced.stdout


def test_a_missing_peer_is_refused_with_the_remedy(tool, tmp_path):
    result = tool.run("--peers", tmp_path)
    assert result.exit_code == 2
    assert "has no openvino; run --setup" in result.stderr


def test_slow_short_and_unsupported_peers_are_shown_as_such(tool, tmp_path, monkeypatch):
    # Seconds and tokens of each engine and variant.
    script = {
        ("gpt3dist", ""): (1, 1),
        ("openvino", "batching"): (4, 1),
        ("openvino", "stateful"): (7, 1),
        ("llamacpp", ""): (50, 1),
        ("ctranslate2", ""): (0.1, 0),
    }
    asked, order = {}, []

    class Scripted:
        alive = True

        def __init__(self, engine, folder, threads):
            self.key = (engine,)

        def ask(self, method, variant=None, prompts=None, limit=0, **_):
            if method == "load":
                self.key += (variant,)
                return {} if self.key in script else {"status": "unsupported", "reason": ""}
            if method == "convert":
                return {}
            asked.setdefault(self.key, []).append(prompts)
            order.append(self.key)
            seconds, tokens = script[self.key]
            if self.key == ("openvino", "batching") and len(asked[self.key]) == 4:
                tokens = 0  # one short run, after two warm-ups and a good one
            late = 0 < limit < seconds
            return {"status": "stopped"} if late else {"seconds": seconds, "tokens": [[0] * tokens]}

        def close(self):
            pass

    monkeypatch.setattr(tool.race, "Process", Scripted)
    monkeypatch.setattr(tool.entrant, "Process", Scripted)
    for peer in ("openvino", "llamacpp", "ctranslate2"):
        (tmp_path / peer / "bin/python").mkdir(parents=True)
    places = "--peers", tmp_path, "--json", tmp_path / "race.json"
    result = tool.run(
        "--race", "random:tiny", "int8", "--only", "prefill", "--patience", 2, *places
    )
    [row] = [line for line in result.stdout.splitlines() if line.startswith("| prefill")]
    cells = [cell.strip() for cell in row.split("|")[2:9]]
    assert cells == ["1.000", "4.000", "> 8.50", "failed", "unsupported", "OpenVINO GenAI", "4.00x"]
    assert "gave 1 sequences of [0] tokens, not 1 of 1" in result.stdout
    assert asked["gpt3dist", ""] == asked["openvino", "batching"]
    assert asked["openvino", "stateful"] == asked["openvino", "batching"][:-4]  # not repeated
    # A peer whose run came out short still gets its other turns.
    assert order[-12:] == [("gpt3dist", ""), ("openvino", "batching"), ("ctranslate2", "")] * 4


@pytest.mark.parametrize(
    ("workload", "ours", "floor", "verdict"),
    [
        ("batch", 4, 1, "met"),
        ("batch", 5.5, 4.9, "missed"),
        ("batch", 6.5, 6, "met at the floor"),
        ("batch", 7.5, 6, "missed"),
        ("decode", 6.5, 6, "missed"),
    ],
)
def test_a_target_beyond_the_floor_is_met_near_the_floor(tool, workload, ours, floor, verdict):
    times = {"gpt3dist": ours, "openvino": 10}
    cells = {name: {"status": "timed", "seconds": seconds} for name, seconds in times.items()}
    assert tool.standings.Standing(workload, floor, 2, cells).verdict == verdict
