"""Rollouts inside a megatron-core job: sample, train on the best, refresh, and go round again.

    torchrun --nproc-per-node 2 examples/megatron_rollout.py

A tiny model with random weights learns, on the CPU, to write token ids below 16.
"""

import contextlib

import torch
import torch.distributed as dist
from megatron.core import parallel_state, tensor_parallel
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.transformer import TransformerConfig

from gpt3dist import Completion, Generator

PROMPT, LENGTH = [63], 8


def build_model() -> GPTModel:
    # megatron-core assumes a GPU in these two places. A job with GPUs needs neither line.
    torch.cuda.current_device = lambda: "cpu"
    tensor_parallel.get_cuda_rng_tracker().fork = lambda *_: contextlib.nullcontext()
    torch.manual_seed(0)
    config = TransformerConfig(
        num_layers=2,
        hidden_size=64,
        num_attention_heads=4,
        hidden_dropout=0,
        attention_dropout=0,
        tensor_model_parallel_size=dist.get_world_size(),
        use_cpu_initialization=True,
    )
    return GPTModel(config, get_gpt_layer_local_spec(), vocab_size=64, max_sequence_length=32)


def reward(completion: Completion) -> float:
    return sum(token < 16 for token in completion.tokens) / LENGTH


def loss_of(model: GPTModel, completions: list[Completion]) -> torch.Tensor:
    ids = torch.tensor([PROMPT + completion.tokens for completion in completions])
    positions = torch.arange(LENGTH).expand(len(ids), -1)
    future = torch.ones(1, 1, LENGTH, LENGTH).triu(1).bool()
    return model(ids[:, :-1], positions, future, labels=ids[:, 1:]).mean()


def main() -> None:
    dist.init_process_group("gloo")
    parallel_state.initialize_model_parallel(dist.get_world_size())
    model = build_model()
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
    # Every rank runs every line, and gets the same results.
    with Generator.from_megatron(model) as generator:
        for step in range(12):
            samples = generator.generate([PROMPT], n=64, max_new_tokens=LENGTH, seed=step)
            optimizer.zero_grad()
            loss_of(model, sorted(samples, key=reward)[-8:]).backward()
            optimizer.step()
            generator.update_weights()
            if dist.get_rank() == 0:
                print(f"step {step}: mean reward {sum(map(reward, samples)) / len(samples):.2f}")
        [best] = generator.beam_search([PROMPT], beam_width=4, max_new_tokens=LENGTH)
    if dist.get_rank() == 0:
        print("best beam:", best.tokens)
    dist.destroy_process_group()


if __name__ == "__main__":
    with torch.compiler.set_stance("force_eager"):  # compiling takes longer than this whole run
        main()
