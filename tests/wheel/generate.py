"""What a new user does first. Run it with the Python of an environment that has gpt3dist."""

import json
import re
import subprocess
import sys
import tempfile
from importlib import import_module, resources
from pathlib import Path

import gpt3dist

GPT2, SMOLLM = "openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT, QUESTION = "The capital of France is", "What is the capital of France?"
# transformers' greedy answers, in fp32.
CONTINUATIONS = {
    GPT2: " the capital of the French Republic",
    SMOLLM: " Paris. Paris is the largest",
}
REPLY = "The capital of France is Paris."
SCHEMA = {"type": "object", "properties": {"city": {"enum": ["Paris", "Rome"]}}}
SCHEMA |= {"required": ["city"], "additionalProperties": False}


def check_model(model):
    with gpt3dist.Generator(model, tp=8, device="cpu", dtype="float32") as generator:

        def greedy(prompt, **options):
            text = generator.generate(prompt, temperature=0, **options)[0].text
            print(f"{model}: {text!r}")
            return text

        assert (generator.settings.backend, len(generator.rank_pids)) == ("native", 8)
        assert greedy(PROMPT, max_new_tokens=6) == CONTINUATIONS[model]
        assert re.fullmatch(r" \d{4}\.", greedy("It was built in", regex=r" [0-9]{4}\."))
        assert json.loads(greedy(PROMPT, json_schema=SCHEMA))["city"] in ("Paris", "Rome")
        if model == SMOLLM:
            assert greedy([{"role": "user", "content": QUESTION}], max_new_tokens=7) == REPLY


def check_command(folder):
    (folder / "in.txt").write_text(PROMPT)
    command = [Path(sys.executable).with_name("gpt3dist"), "batch", "in.txt", "-o", "out.jsonl"]
    flags = ["--model", GPT2, "--device=cpu", "--temperature=0", "--max-new-tokens=6"]
    subprocess.run([*command, *flags, "--no-progress"], cwd=folder, check=True)
    row = json.loads((folder / "out.jsonl").read_text())
    assert row["completions"][0]["text"] == CONTINUATIONS[GPT2]


if __name__ == "__main__":
    assert Path(gpt3dist.__file__).is_relative_to(sys.prefix), gpt3dist.__file__
    assert resources.files("gpt3dist").joinpath("bench", "prose.txt").is_file()
    import_module("gpt3dist.server.app")
    check_model(GPT2)
    check_model(SMOLLM)
    with tempfile.TemporaryDirectory() as scratch:
        check_command(Path(scratch))
