"""OpenVINO GenAI's continuous-batching and stateful pipelines."""

import json
import math
import subprocess
import sys
from pathlib import Path

import numpy as np
import openvino as ov
import openvino_genai as genai

from . import Job

# Left alone, OpenVINO computes in bf16 wherever the processor can.
HINTS = {"float32": "f32", "bfloat16": "bf16", "float16": "f16"}


def convert(source: str, precision: str, out: Path) -> None:
    weights = {"float32": "fp32", "int8": "int8"}.get(precision, "fp16")
    command = [Path(sys.executable).with_name("optimum-cli"), "export", "openvino", "-m", source]
    options = ["--task", "text-generation-with-past", "--weight-format", weights]
    subprocess.run([*command, *options, out], check=True)


class Engine:
    interruptible = False

    def __init__(self, model: str, precision: str, threads: int, variant: str) -> None:
        properties = {"INFERENCE_NUM_THREADS": threads}
        if precision == "int8":
            # Fastest with activations quantized too, in large groups, and the rest in bf16.
            config = json.loads(Path(model, "config.json").read_bytes())
            hidden = config.get("hidden_size") or config["n_embd"]
            properties["DYNAMIC_QUANTIZATION_GROUP_SIZE"] = math.gcd(hidden, 128)
            has_bf16 = "BF16" in ov.Core().get_property("CPU", "OPTIMIZATION_CAPABILITIES")
            precision = "bfloat16" if has_bf16 else "float32"
        properties["INFERENCE_PRECISION_HINT"] = HINTS[precision]
        self._stateful = variant == "stateful"
        if self._stateful:
            self._pipeline = genai.LLMPipeline(model, "CPU", ATTENTION_BACKEND="SDPA", **properties)
        else:
            schedule = genai.SchedulerConfig()
            schedule.cache_size = 2  # GB, so that it never grows during a run
            schedule.max_num_batched_tokens = 4096
            schedule.enable_prefix_caching = False
            self._pipeline = genai.ContinuousBatchingPipeline(model, schedule, "CPU", properties)

    def run(self, job: Job) -> list[list[int]]:
        config = genai.GenerationConfig(max_new_tokens=job.new_tokens, ignore_eos=True)
        if job.beam_width > 1:
            config.num_beams = job.beam_width
        if job.samples > 1:
            config.do_sample, config.num_return_sequences = True, job.samples
            config.temperature, config.top_p = job.options["temperature"], job.options["top_p"]
        if self._stateful:
            inputs = genai.TokenizedInputs(*map(_tensor, job.left_padded()))
            return self._pipeline.generate(inputs, config).tokens
        prompts = [_tensor([prompt]) for prompt in job.prompts]
        results = self._pipeline.generate(prompts, [config] * len(prompts))
        return [tokens for result in results for tokens in result.m_generation_ids]


def _tensor(rows: list[list[int]]) -> ov.Tensor:
    return ov.Tensor(np.array(rows, np.int64))
