"""lm-evaluation-harness through the server, beside its own transformers run.

LM_EVAL names the harness's `lm_eval` program, which can have an environment of its own.
"""

import json
import os
import subprocess
from pathlib import Path

import pytest
from server.serving import served

from gpt3dist import Generator

MODEL = "openai-community/gpt2"
TASKS = "likelihood", "choice", "continuation"


def evaluate(folder, kind, arguments):
    """The scores, and the model's answer to every request."""
    command = [os.environ["LM_EVAL"], "--model", kind, "--model_args", arguments, "--device", "cpu"]
    command += ["--tasks", ",".join(TASKS), "--include_path", ".", "--batch_size", "4"]
    command += ["--log_samples", "--output_path", str(folder)]
    subprocess.run(command, check=True, cwd=Path(__file__).with_name("lm_eval_tasks"))
    results, answers = json.loads(next(folder.rglob("results_*")).read_text())["results"], {}
    for task in TASKS:
        lines = next(folder.rglob(f"samples_{task}_*")).read_text(encoding="utf-8").splitlines()
        answers[task] = [x for line in lines for x in json.loads(line)["filtered_resps"]]
    scores = {
        (task, metric): value
        for task in TASKS
        for metric, value in results[task].items()
        if metric.endswith(",none") and "stderr" not in metric
    }
    return scores, answers


@pytest.mark.timeout(900)
@pytest.mark.skipif("LM_EVAL" not in os.environ, reason="set LM_EVAL to the lm_eval program")
def test_scores_equal_the_harnesss_own(tmp_path):
    wanted, theirs = evaluate(tmp_path / "hf", "hf", f"pretrained={MODEL},dtype=float32")
    with Generator(MODEL, dtype="float32") as generator, served(generator) as client:
        arguments = f"model={MODEL},base_url={client.url}/v1/completions,max_length=1024"
        scores, ours = evaluate(tmp_path / "server", "local-completions", arguments)

    pairs = [pair for task in TASKS[:2] for pair in zip(ours[task], theirs[task], strict=True)]
    gap = max(abs(float(a[0]) - float(b[0])) for a, b in pairs)
    print(f"server: {scores}\ntransformers: {wanted}\n{len(pairs)} likelihoods within {gap:.1e}")
    assert len(scores) == 5 and scores == pytest.approx(wanted, rel=1e-4)
    assert gap < 1e-3 and all(a[1] == b[1] for a, b in pairs)  # the second is "is greedy"
    assert ours["continuation"] == theirs["continuation"]
