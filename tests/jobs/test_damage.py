"""Seeded damage to everything that a job parses: its record, its output and its rows."""

import json
import os
import random
import tracemalloc

import pytest
from jobs.sample_files import mixed_rows, write_rows

from gpt3dist import run_job
from gpt3dist.jobs.fields import split_fields
from gpt3dist.jobs.output import Output

VALUES = [None, True, -1, 1e308, "", "x" * 5000, [], [[]], {}, {"a": {"b": []}}, "native"]
PIECES = [b"\n", b"\0", b'"', b"\\", b"{", b"}", b"[", b"]", b",", b":", b" ", b"+", b"-", b"\xff"]
PIECES += [b"[" * 3000, b"9" * 5000, b"NaN", b'{"id": ']


def damaged(data, choose):
    for _ in range(choose.randint(1, 3)):
        at = choose.randint(0, len(data))
        end = choose.choice([at, at + 1, at + choose.randint(0, 300), len(data)])
        data = data[:at] + choose.choice([b"", choose.randbytes(1), *PIECES]) + data[end:]
    return data


def with_odd_value(record, choose):
    header, marks = record.split(b"\n", 1)
    saved = json.loads(header)
    holder = choose.choice([saved, saved["arithmetic"], saved["options"]])
    name = choose.choice([*holder])
    if choose.random() < 0.3:
        del holder[name]
    else:
        holder[name] = choose.choice(VALUES)
    return json.dumps(saved).encode() + b"\n" + marks


@pytest.fixture
def finished(tiny, tmp_path):
    def run():
        return run_job(source, out, tiny, max_new_tokens=1)

    source, out = write_rows(tmp_path / "in.jsonl", mixed_rows(12)), tmp_path / "out"
    run()
    return run, out, tmp_path / "out.job"


def test_a_damaged_job_is_finished_rightly_or_refused_untouched(finished, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda _: None)
    run, out, record = finished
    whole, marks, outcomes = out.read_bytes(), record.read_bytes(), set()
    for seed in range(450):
        choose = random.Random(seed)
        files = [
            (damaged(whole, choose), marks),
            (whole, damaged(marks, choose)),
            (whole, with_odd_value(marks, choose)),
        ][seed % 3]
        out.write_bytes(files[0])
        record.write_bytes(files[1])
        try:
            summary = run()
        except ValueError as error:
            assert str(out) in str(error) and "--overwrite" in str(error), seed
            assert len(str(error)) < 1500 and (out.read_bytes(), record.read_bytes()) == files, seed
            outcomes.add((seed % 3, "refused"))
        else:
            assert (summary.rows, summary.failed, out.read_bytes()) == (12, 2, whole), seed
            outcomes.add((seed % 3, "finished"))
    assert len(outcomes) == 6


@pytest.mark.parametrize("filler", [b"x", b"[", b"\0"])
@pytest.mark.parametrize("name", ["out", "out.job"])
def test_a_huge_line_is_read_in_bounded_memory(finished, name, filler):
    _, out, _ = finished
    start = b'{"gpt3dist_job": ' if name == "out.job" else b"" if filler == b"\0" else b"?"
    out.with_name(name).write_bytes(start + filler * (24 << 20))
    tracemalloc.start()
    try:
        if (name, filler) == ("out", b"\0"):  # as after a power cut
            with Output(out, overwrite=False) as output:
                assert output.rows == 0
        else:
            with pytest.raises(ValueError, match="--overwrite"):
                Output(out, overwrite=False)
        assert tracemalloc.get_traced_memory()[1] < 6 << 20
    finally:
        tracemalloc.stop()


def test_a_pipe_in_place_of_the_record_is_not_waited_for(tmp_path):
    os.mkfifo(tmp_path / "out.job")
    with pytest.raises(ValueError, match="not a plain file"):
        Output(tmp_path / "out", overwrite=False)


def test_rows_split_as_the_json_module_reads_them():
    def parsed(text):
        return json.loads(text, parse_int=str, parse_float=str, parse_constant=str)

    fields = {"id": 1.5, "prompt": 'a "}], \\', "": [{"id": None}, [[], "["]], "é": float("nan")}
    rows = [json.dumps(fields), json.dumps(fields | {"x": [[]] * 120}, separators=(",", " : "))]
    whole_rows = 0
    for seed in range(4000):
        choose = random.Random(seed)
        text = damaged(choose.choice(rows).encode(), choose).decode(errors="replace")
        found = split_fields(text)
        values = {name: parsed(value) for name, value in found.written.items()}
        try:
            expected = parsed(text)
        except (ValueError, RecursionError):
            expected = None
        if expected and isinstance(expected, dict):
            assert found.is_object and (values == expected or "two fields" in found.problem), seed
            whole_rows += 1
        else:
            assert found.problem, seed
    assert whole_rows > 50
