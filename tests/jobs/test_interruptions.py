"""Real processes, really killed."""

import os
import resource
import signal
import subprocess
import sys
import time

import psutil
import pytest
from jobs.sample_files import mixed_rows, write_rows

from gpt3dist import EngineError, Generator, run_job
from gpt3dist.jobs.output import Output

OPTIONS = {"max_new_tokens": 8}


@pytest.fixture(scope="module")
def unbroken(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    source = write_rows(folder / "in.jsonl", mixed_rows(400))
    run_job(source, folder / "out", tiny, **OPTIONS)
    return source, (folder / "out").read_bytes()


def finish(unbroken, out, model, **engine):
    source, whole = unbroken
    summary = run_job(source, out, model, **OPTIONS, **engine)
    assert 0 < summary.resumed < summary.rows
    assert out.read_bytes() == whole


def test_kill_9_leaves_nothing_running_and_other_degrees_finish_the_job(unbroken, tmp_path):
    out = tmp_path / "out"
    command = [sys.executable, "-m", "gpt3dist", "batch", unbroken[0], "-o", out, "--dp", "2"]
    flags = ["--model", "random:tiny", "--device", "cpu", "--max-new-tokens", "8"]
    with psutil.Popen([*command, *flags, "--kv-memory", "300KiB"]) as job:
        while not (out.exists() and out.stat().st_size):
            assert job.poll() is None
            time.sleep(0.005)
        replicas = job.children(recursive=True)
        job.kill()
    _, alive = psutil.wait_procs(replicas, timeout=10)
    assert replicas and all(process.status() == psutil.STATUS_ZOMBIE for process in alive)
    finish(unbroken, out, "random:tiny", dp=2, tp=2, device="cpu")


def after_first_write(monkeypatch, action):
    write = Output.write

    def write_then_act(self, answers):
        monkeypatch.setattr(Output, "write", write)
        write(self, answers)
        action()

    monkeypatch.setattr(Output, "write", write_then_act)


def test_a_dead_rank_stops_the_job_without_failing_rows(unbroken, tiny, tmp_path, monkeypatch):
    with Generator("random:tiny", tp=2, kv_memory="300KiB", device="cpu") as generator:
        after_first_write(monkeypatch, lambda: os.kill(generator.rank_pids[1], signal.SIGKILL))
        with pytest.raises(EngineError, match="rank 1"):
            run_job(unbroken[0], tmp_path / "out", generator, **OPTIONS)
    finish(unbroken, tmp_path / "out", tiny)


def test_a_dead_replica_stops_the_job(unbroken, tiny, tmp_path, monkeypatch):
    started, popen = [], subprocess.Popen
    monkeypatch.setattr(
        subprocess, "Popen", lambda *a, **k: started.append(popen(*a, **k)) or started[-1]
    )
    after_first_write(monkeypatch, lambda: started[0].kill())
    with pytest.raises(EngineError, match="replica 1 was killed"):
        run_job(unbroken[0], tmp_path / "out", "random:tiny", dp=2, device="cpu", **OPTIONS)
    finish(unbroken, tmp_path / "out", tiny)


def test_a_disk_that_fills(unbroken, tiny, tmp_path, monkeypatch):
    """A limit on file sizes cuts a write short as a full disk does; it is lifted at once after."""
    write, limits = Output.write, resource.getrlimit(resource.RLIMIT_FSIZE)

    def limited(self, answers):
        resource.setrlimit(resource.RLIMIT_FSIZE, (20_001, limits[1]))
        try:
            write(self, answers)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)

    with monkeypatch.context() as patch, pytest.raises(OSError, match="same command to resume"):
        patch.setattr(Output, "write", limited)
        run_job(unbroken[0], tmp_path / "out", tiny, **OPTIONS)
    finish(unbroken, tmp_path / "out", tiny)


def test_an_input_that_changes_under_the_job_stops_it(tmp_path, monkeypatch):
    source = write_rows(tmp_path / "in.jsonl", mixed_rows(400))
    after_first_write(monkeypatch, lambda: write_rows(source, mixed_rows(12)))
    with pytest.raises(ValueError, match="changed while"):
        run_job(source, tmp_path / "out", "random:tiny", kv_memory="300KiB", **OPTIONS)
