"""Real processes, really killed."""

import os
import resource
import shutil
import signal
import subprocess
import sys
import time

import psutil
import pytest
from jobs.sample_files import mixed_rows, read_rows, write_rows
from runtime.launching import wait_until
from safetensors.torch import load_file, save_file

from gpt3dist import EngineError, Generator, convert, run_job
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


@pytest.mark.parametrize(
    ("sent", "cause"),
    [(signal.SIGKILL, "was killed"), (signal.SIGSTOP, "has not answered for 1 s")],
)
def test_a_lost_replica_stops_the_job(unbroken, tiny, tmp_path, monkeypatch, sent, cause):
    monkeypatch.setenv("GPT3DIST_TIMEOUT", "1")
    # Given all its rows at once, the replica could have answered them before the signal.
    monkeypatch.setattr("gpt3dist.jobs.dispatcher._MOST_HELD", 16)
    engine = {"dp": 2, "device": "cpu", "kv_memory": "300KiB"}  # so that rows end a few at a time
    started, popen = [], subprocess.Popen
    monkeypatch.setattr(
        subprocess, "Popen", lambda *a, **k: started.append(popen(*a, **k)) or started[-1]
    )
    after_first_write(monkeypatch, lambda: started[0].send_signal(sent))
    with pytest.raises(EngineError, match=f"replica 1 {cause}"):
        run_job(unbroken[0], tmp_path / "out", "random:tiny", **engine, **OPTIONS)
    assert started[0].returncode == -signal.SIGKILL
    finish(unbroken, tmp_path / "out", tiny)


def test_replicas_never_mix_two_versions_of_the_weights(unbroken, tmp_path, monkeypatch):
    def load_after_the_replica(self, **engine):
        [replica] = set(psutil.Process().children()) - before
        wait_until(lambda: any(x.path == str(file) for x in replica.open_files()))
        save_file({name: x + 1 for name, x in load_file(file).items()}, tmp_path / "new")
        (tmp_path / "new").replace(file)
        load(self, **engine)

    convert("random:tiny", tmp_path / "model")
    [file], before = (tmp_path / "model").glob("*.safetensors"), set(psutil.Process().children())
    load = Generator.__init__
    monkeypatch.setattr(Generator, "__init__", load_after_the_replica)
    with pytest.raises(EngineError, match=r"replica 1: .*(were replaced|changed while)"):
        run_job(unbroken[0], tmp_path / "out", file.parent, dp=2, device="cpu", **OPTIONS)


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


def replace(out):
    out.with_name("notes").write_text("my notes\n")
    out.with_name("notes").replace(out)


def write_at(offset, data):
    def action(out):
        with out.open("r+b") as file:
            file.seek(offset, os.SEEK_END if offset == 0 else os.SEEK_SET)
            file.write(data)

    return action


@pytest.mark.parametrize(
    ("action", "cause", "resumable"),
    [
        (os.unlink, "deleted", True),
        (lambda out: shutil.rmtree(out.parent), "deleted", True),
        (lambda out: out.rename(out.with_name("moved")), "moved", True),
        (lambda out: os.truncate(out, 0), "truncated", True),
        (lambda out: os.truncate(out, 30), "truncated", True),
        (replace, "replaced", False),
        (write_at(0, b"more\n"), "added to", False),
        (write_at(9, b"X"), "edited", False),
    ],
)
def test_success_means_that_the_output_is_whole(
    tiny, tmp_path, monkeypatch, action, cause, resumable
):
    source, out = write_rows(tmp_path / "in.jsonl", mixed_rows(20)), tmp_path / "folder" / "out"
    out.parent.mkdir()
    after_first_write(monkeypatch, lambda: action(out))
    with pytest.raises(ValueError, match=f"{cause} .*while the job was running"):
        run_job(source, out, tiny, **OPTIONS)
    out.parent.mkdir(exist_ok=True)
    if resumable:
        assert run_job(source, out, tiny, **OPTIONS).rows == len(read_rows(out)) == 20
    else:
        with pytest.raises(ValueError, match="not what the job wrote"):
            run_job(source, out, tiny, **OPTIONS)


@pytest.mark.parametrize("action", [replace, lambda out: out.write_text("my notes\n")])
def test_a_file_put_there_while_the_model_loads_is_left_alone(tmp_path, action):
    with Output(out := tmp_path / "out", overwrite=False) as output:
        action(out)
        with pytest.raises(ValueError, match="while the job was running"):
            output.begin({})
    assert out.read_text() == "my notes\n"


def test_deleting_the_record_does_not_spoil_the_output(unbroken, tiny, tmp_path, monkeypatch):
    after_first_write(monkeypatch, (tmp_path / "out.job").unlink)
    run_job(unbroken[0], tmp_path / "out", tiny, **OPTIONS)
    assert (tmp_path / "out").read_bytes() == unbroken[1]
