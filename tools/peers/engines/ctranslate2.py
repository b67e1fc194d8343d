"""CTranslate2's `generate_batch`."""

import json
from pathlib import Path

import ctranslate2

from . import Job, Unsupported


def convert(source: str, precision: str, out: Path) -> None:
    if precision not in ctranslate2.get_supported_compute_types("cpu"):
        raise Unsupported(f"CTranslate2 has no {precision} on this processor")
    ctranslate2.converters.TransformersConverter(source).convert(str(out), quantization=precision)


class Engine:
    interruptible = False

    def __init__(self, model: str, precision: str, threads: int, variant: str) -> None:
        self._generator = ctranslate2.Generator(
            model, compute_type=precision, intra_threads=threads
        )
        self._vocabulary = json.loads(Path(model, "vocabulary.json").read_bytes())

    def run(self, job: Job) -> list[list[int]]:
        options = {"beam_size": job.beam_width, "num_hypotheses": job.samples}
        if job.samples > 1:
            options |= {
                "sampling_topk": 0,
                "sampling_topp": job.options["top_p"],
                "sampling_temperature": job.options["temperature"],
            }
        results = self._generator.generate_batch(
            [[self._vocabulary[token] for token in prompt] for prompt in job.prompts],
            max_length=job.new_tokens,
            min_length=job.new_tokens,
            include_prompt_in_result=False,  # which also runs the prompt in one step
            **options,
        )
        return [tokens for result in results for tokens in result.sequences_ids]
