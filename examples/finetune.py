"""Fine-tune a model on a few answers, save it, and generate from the result.

    torchrun --standalone --nproc-per-node 2 examples/finetune.py tuned

Each process is one tensor-parallel rank. With plain `python` there is one.
"""

from pathlib import Path

import click
import torch
from torch.nn.utils.rnn import pad_sequence

from gpt3dist import Generator
from gpt3dist.pretrained import GPT3Model

ANSWERS = {
    "Q: Who splits the heads?\nA:": " Every rank does.",
    "Q: When is the bias added?\nA:": " Once, after the sum.",
}


@click.command(help=__doc__)
@click.argument("out", type=click.Path(path_type=Path))
@click.option("--model", "name", default="openai-community/gpt2", show_default=True)
@click.option("--steps", default=12, show_default=True)
@click.option("--lr", default=1e-4, show_default=True)
@click.option("--jit/--no-jit", default=True, help="Compile the fusions in the first step.")
def main(out: Path, name: str, steps: int, lr: float, jit: bool) -> None:
    if out.exists():
        raise click.UsageError(f"{out} already exists; name a new folder")
    torch.manual_seed(0)
    model = GPT3Model.from_pretrained(
        name, sequence_parallel=True, activation_checkpointing=True, jit_fusion=jit
    ).train()
    tokenizer, first = model.tokenizer, model.group.rank == 0
    if tokenizer is None:
        raise click.UsageError(f"{name} has no tokenizer")

    # Every rank takes the same batch: rows of prompt, answer and end token, padded on the right.
    end = list(model.source.eos_ids[:1])
    rows = [torch.tensor(tokenizer.encode(q + a) + end) for q, a in ANSWERS.items()]
    ids = pad_sequence(rows, batch_first=True)
    prompts_len = [len(tokenizer.encode(question)) for question in ANSWERS]
    inputs_len = [len(row) for row in rows]

    optimizer = torch.optim.AdamW(model.parameters(), lr=lr)
    for step in range(1, steps + 1):
        loss = model(
            ids[:, :-1],
            labels=ids[:, 1:],
            prompts_len=prompts_len,
            inputs_len=inputs_len,
            parallel_output=True,  # the logits stay split
        ).loss
        loss.backward()
        model.clip_grad_norm_(1.0)
        optimizer.step()
        optimizer.zero_grad()
        if first:
            print(f"step {step}: loss {loss.item():.4f}", flush=True)
    model.save_pretrained(out)

    with Generator(out, tp=model.group.size) as generator:
        completions = generator.generate(list(ANSWERS), temperature=0, max_new_tokens=32)
    if first:
        for question, completion in zip(ANSWERS, completions, strict=True):
            print(question + completion.text)


if __name__ == "__main__":
    main()
