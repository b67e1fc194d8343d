"""The native back end on one host imports torch in no process, whatever the degrees or format."""

import pytest
from runtime.launching import family, python

import gpt3dist

SCRIPT = """
import sys, gpt3dist
from runtime.launching import workload

model, tp, pp, quantize = sys.argv[1:]
with gpt3dist.Generator(model, tp=int(tp), pp=int(pp), quantize=quantize or None) as generator:
    workload(generator)
    print(generator.settings.backend, "torch" in sys.modules, flush=True)
    input()
print("torch" in sys.modules)
"""
NO_GPU = {"CUDA_VISIBLE_DEVICES": ""}


def has_torch(process):
    return any("libtorch" in part.path for part in process.memory_maps())


@pytest.mark.parametrize(
    ("to", "tp", "pp", "quantize"),
    [(None, 1, 1, ""), ("hf", 3, 1, "int8"), ("megatron", 2, 2, "")],
)
def test_a_whole_run(tmp_path, to, tp, pp, quantize):
    model = tmp_path / "model" if to else "random:tiny"
    if to:
        gpt3dist.convert("random:tiny", model, to=to)
    with python("-c", SCRIPT, model, tp, pp, quantize, env=NO_GPU) as run:
        assert run.stdout.readline() == "native False\n", run.communicate("\n")[1]
        processes = family(run.pid)
        assert len(processes) == tp * pp + (tp * pp > 1)  # with the supervisor
        assert not any(map(has_torch, processes))
        assert run.communicate("\n") == ("False\n", "")


def test_the_command_line():
    command = "-X", "importtime", "-m", "gpt3dist", "generate", "--model=random:tiny", "--prompt=a"
    with python(*command, env=NO_GPU) as run:
        report = run.communicate()[1]
    imported = {line.rpartition("|")[2].strip() for line in report.splitlines()}
    assert run.returncode == 0 and "numpy" in imported
    assert not imported & {"torch", "huggingface_hub", "jinja2", "aiohttp", "llguidance", "yaml"}


def test_torch_would_be_noticed():
    with python("-c", "import torch; print(flush=True); input()") as run:
        run.stdout.readline()
        assert has_torch(family(run.pid)[0])
