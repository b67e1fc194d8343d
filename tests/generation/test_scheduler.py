"""The loop, scheduler and page pool, on a runner whose "model" is a hash of what a row reads."""

import contextlib
import random
import zlib
from collections import Counter, deque
from concurrent.futures import wait

import numpy as np
import pytest
import torch
from generation.support import heir_words, idle, make_guessing_pay

from gpt3dist.generation.loop import Loop
from gpt3dist.generation.options import make_options
from gpt3dist.generation.recipe import ModelFacts, Recipe
from gpt3dist.generation.request import Request
from gpt3dist.generation.runner import Capacity
from gpt3dist.generation.scheduler import check_fits
from gpt3dist.generation.step import ints
from gpt3dist.ops.plan import PAGE_TOKENS
from gpt3dist.ops.reference.selection import TorchLogits
from gpt3dist.text import byte_tokenizer

VOCAB, CONTEXT = 24, 96
FACTS = ModelFacts(VOCAB, CONTEXT, (0,), None, {}, byte_tokenizer(257))
TABLE = torch.randn(4099, VOCAB, generator=torch.Generator().manual_seed(0))
LOGPROBS = TABLE.log_softmax(1).tolist()


def table_row(history):
    return zlib.crc32(bytes(history)) % len(TABLE)


class Queued(TorchLogits):
    """As on a GPU, the next plan can read what is relayed, and spoils the logits."""

    relayed = ()

    def queue_sample(self, rules):
        drawn = self.sample(rules)
        self.relayed += (*drawn[0],)
        return lambda: drawn

    def queue_best(self, rules, sizes, counts, heirs):
        found = self.best(rules, sizes, counts)
        self.relayed += (*heir_words(found, counts, heirs),)
        return lambda: found


class HashRunner:
    """KV memory holds the tokens themselves, so one wrong slot changes a row's logits."""

    draft_share = 0.05

    def __init__(self, capacity, after_step, queues):
        self.exact, self.queues = not queues, queues
        self.logits, self.ahead = None, Counter()
        self.capacity, self.after_step, self.plans = capacity, after_step, deque()
        self.kv = np.full((capacity.pages, PAGE_TOKENS), 254, np.uint8)

    def build_draft(self):
        assert not self.plans
        return True

    def launch(self, plan):
        self.plans.append(plan)
        assert len(self.plans) <= self.capacity.depth
        assert 0 < plan.rows <= self.capacity.rows
        assert len(plan.outputs) <= self.capacity.outputs
        assert plan.rows - len(plan.outputs) <= self.capacity.prefill
        assert plan.positions.max() < CONTEXT

    def finish(self):
        plan = self.plans.popleft()
        if plan.relayed_words:
            self.ahead.update(rows=sum(plan.tokens < 0), pages=sum(plan.pages < 0))
            self.ahead.update(prompts=plan.rows > len(plan.outputs))
            unknown = plan.data < 0
            plan.data[unknown] = np.array(self.logits.relayed)[~plan.data[unknown]]
        assert 0 <= plan.pages.min() <= plan.pages.max() < self.capacity.pages
        if self.logits:
            self.logits.values = None
        sources, targets = plan.copies.T
        assert len({*targets} - {*sources}) == len(targets)
        self.kv[targets] = self.kv[sources]
        slots = plan.pages[plan.tables + plan.positions // PAGE_TOKENS] * PAGE_TOKENS
        slots += plan.positions % PAGE_TOKENS
        assert len({*slots}) == plan.rows
        self.kv.flat[slots] = plan.tokens + (128 if plan.draft else 0)
        rows = []
        for start, position in zip(plan.tables, plan.positions, strict=True):
            pages = plan.pages[start : start + position // PAGE_TOKENS + 1]
            history = self.kv[pages].ravel()[: position + 1] & (127 if plan.draft else 255)
            assert history.max() < VOCAB  # neither unwritten nor left by a draft
            row = table_row(history)
            rows.append(row // 2 if plan.draft and row % 4 == 0 else row)  # drafts can be wrong
        self.after_step()
        self.logits = Queued(TABLE[rows][plan.outputs.tolist()])
        return self.logits


def random_request(rng, headers):
    prompt = rng.choice(headers)[: rng.randint(0, 70)]
    prompt += rng.choices(range(VOCAB), k=rng.randint(not prompt, 20))
    given = {"max_new_tokens": rng.choice([1, 2, 17, 24]), "logprobs": True, "seed": 1}
    kind = rng.choice(["sample", "sample", "beams", "score"])
    if kind == "sample":
        given |= {"n": rng.choice([1, 1, 2, 5]), "temperature": rng.choice([0, 1])}
        given |= {"top_logprobs": rng.choice([0, 2]), "no_repeat_ngram_size": rng.choice([0, 2])}
    elif kind == "beams":
        given |= {"beam_width": (width := rng.choice([1, 2, 3, 5, 8, 8]))}
        given |= {"n": rng.choice([1, rng.randint(1, width)])}
        given |= {"top_logprobs": rng.choice([0, 2]), "stop": rng.choice([(), (), ("\x01",)])}
    return Request(ints(prompt), Recipe(make_options(given, {}), FACTS), 0, kind == "score")


def assert_read_own_history(request):
    results = request.future.result()
    assert len(results) == (1 if request.scoring else request.recipe.options.n)
    for result in results:
        tokens = result.tokens if request.scoring else [*request.prompt, *result.tokens]
        first = 1 if request.scoring else len(request.prompt)
        exact = [LOGPROBS[table_row(tokens[:i])][tokens[i]] for i in range(first, len(tokens))]
        assert result.logprobs == pytest.approx(exact, abs=1e-5)
        for i, found in enumerate(result.top_logprobs or (), first):
            assert [token for token, _ in found] == TABLE[table_row(tokens[:i])].topk(2)[1].tolist()
        assert request.scoring or tokens[-1] <= 1 or len(result.tokens) == request.budget


def run_mix(seed, queues=False):
    rng = random.Random(seed)
    sizes = rng.choice([6, 9, 20, 300]), 1, rng.choice([1, 2, 7, 64]), rng.choice([5, 16, 100])
    capacity = Capacity(*sizes, depth=1 if queues else 1 + seed % 3)
    headers = [rng.choices(range(VOCAB), k=70) for _ in range(2)]
    calls = []
    for _ in range(6):
        calls.append([])
        for request in (random_request(rng, headers) for _ in range(rng.randint(1, 3))):
            with contextlib.suppress(ValueError):
                check_fits(request, capacity)
                calls[-1].append(request)
    started = []

    def start_a_call():
        with contextlib.suppress(IndexError):
            started.extend(call := calls.pop())
            loop.submit(call)

    def after_step():
        if rng.random() < 0.15:
            start_a_call()
        if rng.random() < 0.05:
            rng.choice(started).future.cancel()

    everything = [request for call in calls for request in call]
    loop = Loop(runner := HashRunner(capacity, after_step, queues), speculate=True)
    try:
        while calls:
            start_a_call()
            assert not wait([request.future for request in started], timeout=60).not_done
        assert not wait([request.future for request in everything], timeout=60).not_done
        assert loop.error is None, repr(loop.error.__cause__)
        stats = idle(loop)
    finally:
        loop.stop(RuntimeError("the test is over"))
        loop.join()
    return everything, stats, runner


def test_every_row_reads_its_own_history(monkeypatch):
    make_guessing_pay(monkeypatch)
    finished = cancelled = guessed = accepted = 0
    for seed in range(60):
        requests, stats, _ = run_mix(seed)
        assert stats.pages_touched <= stats.pages
        guessed, accepted = guessed + stats.guessed_tokens, accepted + stats.accepted_guesses
        for request in requests:
            if request.future.cancelled():
                cancelled += 1
            else:
                assert_read_own_history(request)
                finished += 1
    assert finished > 300
    assert cancelled > 30
    assert 0 < accepted < guessed


def test_queuing_a_step_before_its_tokens_are_read_changes_no_result():
    compared, ahead = 0, Counter()
    for seed in range(80):
        (requests, _, runner), (twins, _, _) = run_mix(seed, queues=True), run_mix(seed)
        ahead += runner.ahead
        for request, twin in zip(requests, twins, strict=True):
            if not (request.future.cancelled() or twin.future.cancelled()):
                assert request.future.result() == twin.future.result()
                compared += 1
    assert compared > 300
    assert ahead["rows"] > 3000 and ahead["pages"] > 200 and ahead["prompts"] > 30, ahead
