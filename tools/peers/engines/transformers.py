"""transformers' `generate`, with SDPA attention and its dynamic cache."""

import torch
from transformers import AutoModelForCausalLM, GenerationConfig

from . import Job, Unsupported


class Engine:
    interruptible = True

    def __init__(self, model: str, precision: str, threads: int, variant: str) -> None:
        if precision == "int8":
            raise Unsupported("transformers has no int8 of its own")
        torch.set_num_threads(threads)
        self._model = AutoModelForCausalLM.from_pretrained(model, dtype=precision)
        self._model.generation_config = GenerationConfig(pad_token_id=0)  # and no end token

    @torch.inference_mode()
    def run(self, job: Job) -> list[list[int]]:
        ids, mask = map(torch.tensor, job.left_padded())
        options = {"max_new_tokens": job.new_tokens, "num_beams": job.beam_width}
        if job.samples > 1:
            options |= {name: job.options[name] for name in ("temperature", "top_p", "top_k")}
            options |= {"do_sample": True, "num_return_sequences": job.samples}
        return self._model.generate(ids, attention_mask=mask, **options)[:, ids.shape[1] :].tolist()
