"""llama.cpp through its C batch interface, which is faster than the Python class over it."""

import subprocess
import sys
import tempfile
from pathlib import Path

import llama_cpp as llama
import numpy as np

from . import Job, Unsupported

TYPES = {"float32": ["f32"], "bfloat16": ["bf16", "f16"], "float16": ["f16"], "int8": ["q8_0"]}
MAX_SEQUENCES, CONTEXT = 32, 256  # tokens for each, on average

Row = tuple[int, int, int]  # token, position, sequence


def convert(source: str, precision: str, out: Path) -> None:
    from transformers import AutoModelForCausalLM, AutoTokenizer

    converter = Path(sys.prefix, "source/vendor/llama.cpp/convert_hf_to_gguf.py")
    out.mkdir()
    with tempfile.TemporaryDirectory() as saved:
        # Saving again drops GPT-2's stored attention masks, which the converter refuses.
        AutoModelForCausalLM.from_pretrained(source).save_pretrained(saved)
        AutoTokenizer.from_pretrained(source).save_pretrained(saved)
        for kind in TYPES[precision]:
            options = ["--outtype", kind, "--outfile", out / f"{kind}.gguf"]
            subprocess.run([sys.executable, converter, saved, *options], check=True)


class Engine:
    interruptible = True

    def __init__(self, model: str, precision: str, threads: int, variant: str) -> None:
        llama.llama_backend_init()
        path = bytes(Path(model, f"{variant or TYPES[precision][0]}.gguf"))
        self._model = llama.llama_model_load_from_file(path, llama.llama_model_default_params())
        if not self._model:
            raise RuntimeError(f"llama.cpp could not load {model}")
        self._vocabulary = llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(self._model))
        settings = llama.llama_context_default_params()
        settings.n_ctx = settings.n_batch = MAX_SEQUENCES * CONTEXT
        settings.n_seq_max, settings.kv_unified = MAX_SEQUENCES, True
        settings.n_threads = settings.n_threads_batch = threads
        settings.flash_attn_type = llama.LLAMA_FLASH_ATTN_TYPE_ENABLED
        # Samples share their prompt in one cache; different prompts are faster in a cache each.
        self._shared = llama.llama_init_from_model(self._model, settings)
        settings.kv_unified = False
        self._separate = llama.llama_init_from_model(self._model, settings)
        self._batch = llama.llama_batch_init(settings.n_batch, 0, 1)

    def run(self, job: Job) -> list[list[int]]:
        if job.beam_width > 1:
            raise Unsupported("llama.cpp has no beam search")
        context = self._separate if len(job.prompts) > 1 else self._shared
        memory = llama.llama_get_memory(context)
        llama.llama_memory_clear(memory, False)
        rows, ends = [], []
        for index, prompt in enumerate(job.prompts):
            rows += [(token, at, index * job.samples) for at, token in enumerate(prompt)]
            ends += [len(rows) - 1] * job.samples
        self._decode(context, rows, ends)
        for sequence in range(len(ends)):
            if copy := sequence % job.samples:
                llama.llama_memory_seq_cp(memory, sequence - copy, sequence, -1, -1)
        starts = [rows[end][1] for end in ends]
        sampler = _sampler(job) if job.samples > 1 else None
        steps = [[self._choose(context, sampler, row) for row in ends]]
        while len(steps) < job.new_tokens:
            rows = [(token, starts[i] + len(steps), i) for i, token in enumerate(steps[-1])]
            self._decode(context, rows, list(range(len(rows))))
            steps.append([self._choose(context, sampler, row) for row in range(len(rows))])
        return np.transpose(steps).tolist()

    def _decode(self, context: int, rows: list[Row], outputs: list[int]) -> None:
        batch = self._batch
        batch.n_tokens = len(rows)
        for i, row in enumerate(rows):
            batch.token[i], batch.pos[i], batch.seq_id[i][0] = row
            batch.n_seq_id[i], batch.logits[i] = 1, i in outputs
        if status := llama.llama_decode(context, batch):
            raise RuntimeError(f"llama_decode returned {status}")

    def _choose(self, context: int, sampler: object, row: int) -> int:
        if sampler:
            return llama.llama_sampler_sample(sampler, context, row)
        logits = llama.llama_get_logits_ith(context, row)
        return int(np.ctypeslib.as_array(logits, (self._vocabulary,)).argmax())


def _sampler(job: Job) -> object:
    chain = llama.llama_sampler_chain_init(llama.llama_sampler_chain_default_params())
    llama.llama_sampler_chain_add(chain, llama.llama_sampler_init_temp(job.options["temperature"]))
    llama.llama_sampler_chain_add(chain, llama.llama_sampler_init_top_p(job.options["top_p"], 1))
    llama.llama_sampler_chain_add(chain, llama.llama_sampler_init_dist(0))
    return chain
