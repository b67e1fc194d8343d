"""Two network namespaces, joined by a virtual cable, stand for two hosts."""

import contextlib
import json
import os
import shutil
import subprocess
import sys

import pytest
from runtime.launching import running, wait_until, workload

from gpt3dist import Generator
from gpt3dist.jobs import run_job

MASTER, PORT, TIMEOUT = "10.0.0.1", "29500", 4  # the namespaces reach nothing but each other

SCRIPT = f"""
import json, os, time
from gpt3dist import Generator
from runtime.launching import workload

memory = "64MiB" if os.environ["GROUP_RANK"] == "0" else "32MiB"
with Generator("random:tiny", device="cpu", tp=2, pp=2, kv_memory=memory) as generator:
    time.sleep({TIMEOUT + 1})
    found = workload(generator)
    found["shares memory"] = "memfd:gpt3dist" in open("/proc/self/maps").read()
    found["bytes"] = generator.stats().pages * generator.capacity.page_bytes
try:
    Generator("random:tiny", tp=4)
except ValueError as error:
    print(json.dumps(found | {{"second": str(error)}}))
"""


def ip(command):
    subprocess.run(["ip", *command.split()], check=True, capture_output=True)


@pytest.fixture
def hosts():
    names = [f"gpt3dist-test-{os.getpid()}-{number}" for number in (1, 2)]
    if not shutil.which("ip"):
        pytest.skip("needs iproute2")
    with contextlib.ExitStack() as stack:
        try:
            for name in names:
                ip(f"netns add {name}")
                stack.callback(ip, f"netns delete {name}")
            ip(f"-n {names[0]} link add cable type veth peer name cable netns {names[1]}")
        except subprocess.CalledProcessError as error:
            pytest.skip(f"cannot make network namespaces: {error.stderr.decode()}")
        for number, name in enumerate(names, 1):
            ip(f"-n {name} address add 10.0.0.{number}/24 dev cable")
            ip(f"-n {name} link set lo up")
            ip(f"-n {name} link set cable up")
        yield names


def on(host, *arguments, **env):
    env |= {"GPT3DIST_TIMEOUT": str(TIMEOUT), "TORCH_CPP_LOG_LEVEL": "ERROR"}
    return running("ip", "netns", "exec", host, sys.executable, *arguments, env=env)


def torchrun_on(hosts, *arguments):
    """Two ranks on each host. Returns what each host printed."""
    launcher = "-m", "torch.distributed.run", "--nnodes=2", "--nproc-per-node=2"
    launcher += f"--master-addr={MASTER}", f"--master-port={PORT}"
    with (
        on(hosts[0], *launcher, "--node-rank=0", *arguments) as first,
        on(hosts[1], *launcher, "--node-rank=1", *arguments) as second,
    ):
        printed = [agent.communicate(timeout=120) for agent in (first, second)]
    assert (first.returncode, second.returncode) == (0, 0), printed
    return printed


def test_the_same_script_on_two_hosts(hosts, tiny, tmp_path):
    (script := tmp_path / "script.py").write_text(SCRIPT)
    (output, _), (others_output, _) = torchrun_on(hosts, script)
    found = json.loads(output)
    assert others_output == ""
    assert found.pop("shares memory")
    assert 31 << 20 < found.pop("bytes") <= 32 << 20
    assert "one Generator" in found.pop("second")
    assert found == workload(tiny)


def test_a_job_resumes_after_a_cut_link_and_a_killed_rank(hosts, tiny, tmp_path):
    source, output = tmp_path / "prompts.txt", tmp_path / "output.jsonl"
    source.write_text("".join(f"prompt {number}\n" for number in range(800)))
    run_job(source, tmp_path / "unbroken.jsonl", tiny, seed=1, max_new_tokens=16, logprobs=True)
    job = "-m", "gpt3dist", "batch", source, "-o", output, "--model=random:tiny", "--device=cpu"
    job += "--seed=1", "--max-new-tokens=16", "--logprobs", "--no-progress", "--tp=2"

    def written():
        return output.stat().st_size if output.exists() else 0

    def break_it(fault):
        """Without torchrun, whose agents would end the ranks for us. The sums cross the cable."""
        env, before = {"WORLD_SIZE": "2", "MASTER_ADDR": MASTER, "MASTER_PORT": PORT}, written()
        with (
            on(hosts[0], *job, "--kv-memory=50KiB", RANK="0", **env) as first,
            on(hosts[1], *job, "--kv-memory=50KiB", RANK="1", **env) as second,
        ):
            wait_until(lambda: written() > before or first.poll() is not None)
            fault(second)
            errors = [rank.communicate(timeout=TIMEOUT + 30)[1] for rank in (first, second)]
        return (first.returncode, second.returncode), errors

    statuses, errors = break_it(lambda _: ip(f"-n {hosts[1]} link set cable down"))
    silence = f"has not answered for {TIMEOUT} s: its host or the link to it is down\n"
    assert errors == [f"error: rank 1 {silence}", f"gpt3dist: rank 1 stops: rank 0 {silence}"]
    assert statuses == (2, 1)
    ip(f"-n {hosts[1]} link set cable up")
    statuses, errors = break_it(lambda rank: rank.kill())
    assert (statuses, errors[0]) == ((2, -9), "error: rank 1 has died or closed its connection\n")

    (_, log), _ = torchrun_on(hosts, *job, "--dp=2")
    assert "were already done" in log
    assert output.read_bytes() == (tmp_path / "unbroken.jsonl").read_bytes()


def test_a_world_size_that_does_not_fit(monkeypatch):
    launch = {"RANK": "0", "WORLD_SIZE": "3", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}
    for name, value in launch.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(ValueError, match="world size is 3, but tp 2 x pp 2 takes 4"):
        Generator("random:tiny", tp=2, pp=2)
