import importlib.util
from pathlib import Path

import pytest
from runtime.launching import torchrun


@pytest.mark.skipif(not importlib.util.find_spec("megatron"), reason="needs megatron-core")
def test_inside_a_training_job():
    script = Path(__file__).with_name("inside_megatron.py")
    with torchrun(4, script, env={"TORCHDYNAMO_DISABLE": "1"}) as job:
        output, errors = job.communicate(timeout=240)
    assert job.returncode == 0, errors
    assert output.count("passed") == 4


def test_update_weights_needs_a_live_model(tiny):
    with pytest.raises(ValueError, match="from_megatron"):
        tiny.update_weights()
