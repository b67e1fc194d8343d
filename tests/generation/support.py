"""What the tests of the generation loop share."""

import contextlib
import functools
import random
import time
import types

import torch
import transformers
from conftest import TINY

from gpt3dist import Generator
from gpt3dist.generation import speculation
from gpt3dist.generation.scheduler import Scheduler
from gpt3dist.generation.step import SchedulerOutput

TINY_END = 256

on_cpu = functools.partial(Generator, device="cpu")


def tiny_with_pages(count):
    with on_cpu(TINY, kv_memory=2**29) as roomy:
        page_bytes = 2**29 // roomy.stats().pages
    return on_cpu(TINY, kv_memory=count * page_bytes)


def random_ids(count, seed=0, below=256):
    return random.Random(seed).choices(range(below), k=count)


def prose(generator, count):
    """`count` ids of text that a model finds neither trivial nor absurd."""
    rng = random.Random(0)
    people = ["The keeper", "Her brother", "A stranger", "Nobody", "The harbour master"]
    deeds = ["counted", "painted", "sold", "forgot", "mended", "watched"]
    things = ["boats", "lamps", "nets", "letters", "gulls", "barrels"]
    text = " ".join(
        f"{rng.choice(people)} {rng.choice(deeds)} {rng.randint(2, 99)} {rng.choice(things)}."
        for _ in range(count // 4 + 1)
    )
    return generator.tokenizer.encode(text)[:count]


def idle(source):
    """The stats of a Generator or Loop once its work has ended and the KV pool is whole."""
    deadline = time.monotonic() + 60
    while (stats := source.stats()).running or stats.pages_in_use:
        assert time.monotonic() < deadline, stats
        time.sleep(0.001)
    return stats


def content(completions):
    """Everything but the prompt's place in its call."""
    return [
        (c.text, c.tokens, c.logprobs, c.top_logprobs, c.score, c.finish_reason)
        for c in completions
    ]


def assert_joins(chunks, completion):
    assert "".join(chunk.text for chunk in chunks) == completion.text
    for field in ("tokens", "logprobs", "top_logprobs"):
        joined = [item for chunk in chunks for item in getattr(chunk, field) or ()]
        assert joined == (getattr(completion, field) or [])
    reasons = [chunk.finish_reason for chunk in chunks]
    assert reasons == [*[None] * (len(chunks) - 1), completion.finish_reason]
    assert chunks[-1].score == completion.score


def make_drafts_pay(monkeypatch):
    """A clock on which every real step costs the same and drafts little, whatever the load."""
    now, plan = [0.0], SchedulerOutput.plan

    def timed_plan(step, draft, *more):
        now[0] += 0.01 if draft else 1
        return plan(step, draft, *more)

    monkeypatch.setattr(SchedulerOutput, "plan", timed_plan)
    monkeypatch.setattr(speculation, "time", types.SimpleNamespace(perf_counter=lambda: now[0]))


def preempt_at_random(monkeypatch, chance):
    """Besides the preemptions for pages, which spare the oldest group."""
    rng, due = random.Random(0), [False]
    make_room, overlap = Scheduler.make_room, Scheduler.schedule_overlapped

    def preempting(scheduler, can_preempt):
        due[0] = due[0] or rng.random() < chance
        if due[0] and not can_preempt:  # as when pages are short, the steps in flight end first
            return False
        has_room = make_room(scheduler, can_preempt)
        for _ in range(rng.randint(0, len(scheduler.running)) if due[0] else 0):
            scheduler.preempt_newest()
        due[0] = False
        return has_room

    def overlapping(scheduler, step):
        return None if due[0] else overlap(scheduler, step)

    monkeypatch.setattr(Scheduler, "make_room", preempting)
    monkeypatch.setattr(Scheduler, "schedule_overlapped", overlapping)


def oracle(model):
    return transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32).eval()


@contextlib.contextmanager
def _one_thread():
    """torch's threads spin, which makes it several times slower on a busy machine."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


@_one_thread()
@torch.no_grad()
def their_logprobs(model, ids):
    """[len(ids), vocabulary]"""
    return model(torch.tensor([ids])).logits[0].log_softmax(-1)


@_one_thread()
def their_generate(model, ids, ends, **options):
    """Each sequence's new tokens without padding, and its score if beams were searched."""
    output = model.generate(
        torch.tensor([ids]),
        attention_mask=torch.ones(1, len(ids), dtype=torch.long),
        eos_token_id=ends,
        pad_token_id=ends[0],
        do_sample=False,
        return_dict_in_generate=True,
        output_scores=True,
        **options,
    )
    rows = output.sequences[:, len(ids) :].tolist()
    rows = [row[: next((i + 1 for i, t in enumerate(row) if t in ends), None)] for row in rows]
    scores = output.get("sequences_scores")
    return rows, None if scores is None else scores.tolist()


def survivor_words(found, counts, survivors):
    """What `queue_best` leaves for placeholders, given its candidates."""
    words = []
    for group, slots, end_ids, pages in survivors:
        places = range(sum(counts[:group]), sum(counts[: group + 1]))
        going = [at for at in places if found.tokens[at] >= 0 and found.tokens[at] not in end_ids]
        for at in going[:slots]:
            words += found.tokens[at], *pages[found.parents[at]]
        words += [0] * (1 + pages.shape[1]) * (slots - len(going))
    return words
