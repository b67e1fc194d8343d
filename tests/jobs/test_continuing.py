"""Appended rows, retries of failed ones, and the order in which rows run."""

import json
import os
import random
import shutil
from pathlib import Path

import pandas
import pytest
from jobs.sample_files import mixed_rows, read_rows, write_rows

from gpt3dist import Generator, run_job
from gpt3dist.jobs import running
from gpt3dist.jobs.ordering import group_by_prefix
from gpt3dist.ops.native.library import ISA_VARIABLE


@pytest.fixture
def run(tiny, tmp_path):
    def run(source, output="out", **arguments):
        return run_job(source, tmp_path / output, tiny, **{"max_new_tokens": 3} | arguments)

    return run


def save(path, count):
    frame = pandas.DataFrame({"prompt": [f"row {i}" for i in range(count)]})
    if path.suffix == ".parquet":
        frame.to_parquet(path)
    elif ".json" in path.name:
        frame.to_json(path, orient="records", lines=".jsonl" in path.name)
    else:
        frame.to_csv(path, index=False)
    return path


@pytest.mark.parametrize("name", ["in.jsonl", "in.json", "in.csv.gz", "in.parquet"])
@pytest.mark.parametrize("output", ["out.jsonl", "out.csv", "out.parquet"])
def test_appended_rows_continue_a_finished_job(run, tmp_path, name, output):
    run(save(tmp_path / name, 3), output)
    assert run(save(tmp_path / name, 5), output).resumed == 3
    run(tmp_path / name, f"whole-{output}")
    assert (tmp_path / output).read_bytes() == (tmp_path / f"whole-{output}").read_bytes()


def test_an_appended_id_may_not_take_an_earlier_rows_number(run, tmp_path):
    run(write_rows(tmp_path / "in.jsonl", [{"prompt": "a"}]))
    with pytest.raises(ValueError, match="different input at line 1"):
        run(write_rows(tmp_path / "in.jsonl", [{"prompt": "a"}, {"id": 1, "prompt": "b"}]))


@pytest.mark.parametrize(("folder", "name"), [("version_1", "in.txt"), ("version_2", "in.csv")])
def test_a_stored_job_takes_appended_rows(tmp_path, monkeypatch, folder, name):
    """Both were cut off in their third line."""
    shutil.copytree(Path(__file__).with_name(folder), tmp_path, dirs_exist_ok=True)
    monkeypatch.setenv(ISA_VARIABLE, "portable")
    source, out = tmp_path / name, tmp_path / "out.jsonl"
    rows, stored = source.read_text(), out.read_bytes()
    with Generator("random:tiny", device="cpu") as generator:
        source.write_text(rows.replace("two", "2") + "five\n")
        with pytest.raises(ValueError, match="different input"):
            run_job(source, out, generator, max_new_tokens=3)
        for more, resumed in (("five\n", 2), ("five\nsix\n", 5)):
            source.write_text(rows + more)
            assert run_job(source, out, generator, max_new_tokens=3).resumed == resumed
    assert out.read_bytes().startswith(stored) and len(read_rows(out)) == 6


def repaired(count):
    rows = mixed_rows(count)
    rows[7] = {"id": "r7", "prompt": "repaired"}
    return rows


def test_a_retry_runs_only_the_failed_rows_and_new_ones(run, tmp_path):
    source = write_rows(tmp_path / "in.jsonl", mixed_rows(20))
    run(source)
    (tmp_path / "out").chmod(0o600)
    write_rows(source, repaired(22))
    with pytest.raises(ValueError, match=r"line 8, which failed.*--retry-failed"):
        run(source)
    summary = run(source, retry_failed=True)
    assert (summary.rows, summary.resumed, summary.failed) == (22, 18, 1)
    assert summary.tokens < run(source, "whole").tokens / 4
    for suffix in ("", ".job"):
        assert (tmp_path / f"out{suffix}").read_bytes() == (
            tmp_path / f"whole{suffix}"
        ).read_bytes()
    assert (tmp_path / "out").stat().st_mode & 0o777 == 0o600
    assert sorted(path.name for path in tmp_path.glob("out*")) == ["out", "out.job"]


@pytest.mark.parametrize("output", ["out.jsonl", "out.csv", "out.parquet"])
def test_a_kill_at_any_sync_or_rename_loses_nothing(tiny, tmp_path, monkeypatch, output):
    """A copy of the folder at that moment is what kill -9 would leave."""

    def run(folder):
        return run_job(source, folder / output, tiny, max_new_tokens=1, retry_failed=True)

    def snapshot():
        states.append(shutil.copytree(job, tmp_path / f"killed-{len(states)}"))

    (job := tmp_path / "job").mkdir()
    source, states, rename = write_rows(tmp_path / "in.jsonl", mixed_rows(12)), [], os.replace
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", lambda _: snapshot())
        patch.setattr(os, "replace", lambda *paths: (snapshot(), rename(*paths), snapshot()))
        run(job)
        write_rows(source, repaired(14))
        run(job)
    monkeypatch.setattr(os, "fsync", lambda _: None)
    run(tmp_path)
    assert len(states) > 10
    for state in states:
        run(state)
        assert (state / output).read_bytes() == (tmp_path / output).read_bytes(), state.name


def test_prompts_that_share_a_long_prefix_become_adjacent():
    for seed in range(30):
        choose = random.Random(seed)
        header = "h" * choose.choice([0, 500])
        keys = [(choose.choice("abc"), choose.choice("xy")) for _ in range(choose.randint(0, 40))]
        prompts = [f"{header}{a * 200}{b * 200}{choose.random()}" for a, b in keys]
        order = group_by_prefix(prompts)
        assert sorted(order) == list(range(len(keys))) and order[:1] == [0][: len(keys)]
        ordered = [keys[i] for i in order]
        assert sum(map(tuple.__ne__, ordered, ordered[1:])) == max(len(set(keys)) - 1, 0)
        short = [f"{header}{a}" for a, _ in keys]
        assert group_by_prefix(short) == list(range(len(keys)))


def test_interleaved_prefixes_are_computed_once_and_the_bytes_stay(tmp_path, monkeypatch):
    rows = [{"prompt": f"{i % 8}" * 160 + f" question {i}"} for i in range(48)]
    source, computed = write_rows(tmp_path / "in.jsonl", rows), {}
    for name in ("grouped", "in order"):
        with Generator("random:tiny", kv_memory="300KiB", threads=1, device="cpu") as generator:
            run_job(source, tmp_path / name, generator, max_new_tokens=2, logprobs=True)
            computed[name] = generator.stats().rows
        monkeypatch.setattr(running.Task, "prefix_key", lambda self, row: "")
    assert (tmp_path / "grouped").read_bytes() == (tmp_path / "in order").read_bytes()
    assert computed["grouped"] < computed["in order"] / 2
    assert json.loads((tmp_path / "grouped").read_text().splitlines()[-1])["id"] == 48
