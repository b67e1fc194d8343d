import runpy
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.fixture
def run(capsys):
    def printed(name):
        runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")
        return capsys.readouterr().out

    return printed


def figures(output):
    return [float(line.split()[0]) for line in output.splitlines()]


def test_stream(run):
    output = run("stream")
    assert output.startswith("The tide went out")
    assert len(output.split()) > 10


def test_beams(run):
    scores = figures(run("beams"))
    assert len(scores) == 6
    assert scores == [*sorted(scores[:3], reverse=True), *sorted(scores[3:], reverse=True)]


def test_score(run):
    output = run("score")
    plain, odd, scrambled = figures(output)
    assert plain < odd < scrambled
    assert output.splitlines()[1].endswith("' theorem'")


def test_retrieval(run):
    cities = [line.split(": ")[1] for line in run("retrieval").splitlines()]
    assert cities[::3] == ["Paris", "Rome", "New York"]
