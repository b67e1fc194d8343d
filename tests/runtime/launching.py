"""Running users' scripts as real processes, and seeing what they leave behind."""

import contextlib
import os
import socket
import subprocess
import sys
import time

import psutil

PROMPTS = ["a", "The tide went out " * 40, "hello there", "xy" * 9]


def workload(generator):
    """Every kind of request, as plain data. One prompt takes more than a step to prefill."""
    options = {"logprobs": True, "max_new_tokens": 12}
    found = generator.generate(PROMPTS, seed=1, n=2, **options)
    found += generator.beam_search(PROMPTS, beam_width=3, n=2, **options)
    chunks = generator.stream_generate("streamed", seed=2, **options)
    streamed = [pair for chunk in chunks for pair in zip(chunk.tokens, chunk.logprobs, strict=True)]
    return {
        "completions": [[c.tokens, c.logprobs, c.score] for c in found],
        "stream": [list(pair) for pair in streamed],
        "scores": [score.logprobs for score in generator.score(PROMPTS)],
    }


@contextlib.contextmanager
def running(*command, env=None, **options):
    """Python with this clone and its tests on its path. Whatever it started ends with the block."""
    tests = os.path.dirname(os.path.dirname(__file__))
    env = (
        os.environ
        | {"PYTHONPATH": f"{tests}:{os.path.dirname(tests)}", "OMP_NUM_THREADS": "1"}
        | (env or {})
    )
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen([*map(str, command)], text=True, env=env, **pipes, **options) as process:
        try:
            yield process
        finally:
            for member in family(process.pid) if process.poll() is None else ():
                with contextlib.suppress(psutil.NoSuchProcess):
                    member.kill()


def python(*arguments, **options):
    return running(sys.executable, *arguments, **options)


def torchrun(ranks, *arguments, **options):
    place = "--master-addr=127.0.0.1", f"--master-port={free_port()}"
    launcher = "-m", "torch.distributed.run", f"--nproc-per-node={ranks}", *place
    return python(*launcher, *arguments, **options)


def output_of(ranks, *arguments):
    """Of a script that must succeed under torchrun. Megatron's fusions are left uncompiled."""
    with torchrun(ranks, *arguments, env={"TORCHDYNAMO_DISABLE": "1"}) as job:
        output, errors = job.communicate(timeout=240)
    assert job.returncode == 0, errors
    return output


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def family(pid):
    root = psutil.Process(pid)
    return [root, *root.children(recursive=True)]


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.01)


def gone(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def assert_all_end(processes):
    wait_until(lambda: all(map(gone, processes)), seconds=5)
