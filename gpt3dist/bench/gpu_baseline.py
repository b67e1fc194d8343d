"""transformers on random weights in a preset's shape: the peer of the GPU benchmark."""

from typing import Any

import torch
import transformers

from gpt3dist.bench.workloads import SAMPLE_TEMPERATURE, TOP_P, Workload
from gpt3dist.checkpoint.presets import PRESETS


class Baseline:
    def __init__(self, preset: str, device: torch.device) -> None:
        # With no end token, every call generates all of its tokens.
        config = transformers.AutoConfig.for_model(
            **PRESETS[preset], bos_token_id=None, eos_token_id=None
        )
        with device:
            model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        self._model, self._device = model.eval(), device

    def generate(self, cache: str, workload: Workload, prompts: list[list[int]]) -> None:
        """With a "static" cache on CUDA, transformers compiles decoding (but not beam search)."""
        longest = max(workload.lengths)
        ids = [[0] * (longest - len(prompt)) + prompt for prompt in prompts]
        mask = [[0] * (longest - len(prompt)) + [1] * len(prompt) for prompt in prompts]
        options: dict[str, Any] = {"num_beams": workload.beam_width}
        if workload.samples > 1:
            options |= {"do_sample": True, "num_return_sequences": workload.samples}
            options |= {"temperature": SAMPLE_TEMPERATURE, "top_p": TOP_P, "top_k": 0}
        self._model.generate(
            torch.tensor(ids, device=self._device),
            attention_mask=torch.tensor(mask, device=self._device),
            max_new_tokens=workload.new_tokens,
            pad_token_id=0,
            cache_implementation=cache,
            **options,
        ).tolist()
