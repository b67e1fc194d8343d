import asyncio
import random
import threading
from concurrent.futures import wait

import pytest
import sentencepiece
from conftest import TINY
from generation.support import assert_joins, idle, on_cpu
from text.samples import sentencepiece_model, write_sentencepiece

from gpt3dist import EngineError
from gpt3dist.generation.executor import Executor

LONG = {"max_new_tokens": 1000, "ignore_eos": True}


def streamed(generator, prompt, **options):
    chunks = list(generator.stream_generate(prompt, **options))
    [whole] = generator.generate([prompt], **options)
    assert_joins(chunks, whole)
    return [chunk.text for chunk in chunks], whole


def test_characters_split_over_tokens(gpt2):
    text = "潮水退去了 👩‍👩‍👧 ok"
    pieces, whole = streamed(gpt2, "Say:", choices=[text], top_logprobs=2)
    assert whole.text == text
    assert "" in pieces[:-1]


def test_the_budget_ends_inside_a_character(tiny):
    pieces, _ = streamed(tiny, "?", choices=["潮😀"], max_new_tokens=5)
    assert pieces == ["", "", "潮", "", "\ufffd"]


def test_sentencepiece_keeps_the_first_space(tmp_path):
    theirs = sentencepiece.SentencePieceProcessor(model_proto=sentencepiece_model())
    with on_cpu("random:gpt3-125m", tokenizer=write_sentencepiece(tmp_path)) as generator:
        pieces, whole = streamed(generator, "the tide", choices=[" went out 😀"])
        assert "the tide" + "".join(pieces) == "the tide went out 😀"
        assert theirs.decode(generator.encode("the tide") + whole.tokens[:-1]) == (
            "the tide went out 😀"
        )


def test_stop_text_is_never_sent_and_held_text_is_released(gpt2):
    options = {"temperature": 0, "max_new_tokens": 5}
    pieces, whole = streamed(gpt2, "A B C D", stop="F G H", **options)
    assert (pieces, whole.finish_reason) == ([" E", " ", "", ""], "stop")
    pieces, whole = streamed(gpt2, "A B C D", stop="F G X", **options)
    assert (pieces, whole.finish_reason) == ([" E", " ", "", "F G H", " I"], "length")


def test_random_stops_cut_at_the_first_to_be_completed(tiny):
    for seed in range(100):
        rng = random.Random(seed)
        text, *stops = ("".join(rng.choices("ab潮", k=k)) for k in (12, 2, 3, 4))
        _, whole = streamed(tiny, "?", choices=[text], stop=stops)
        seen = next((text[:n] for n in range(13) if any(s in text[:n] for s in stops)), None)
        cut = seen and min(seen.find(stop) for stop in stops if stop in seen)
        assert (whole.text, whole.finish_reason) == (text[:cut], "stop" if seen else "eos")


@pytest.mark.parametrize(
    ("option", "expected"), [("stop_on_eol", "one"), ("stop_on_double_eol", "one\ntwo")]
)
def test_line_ends(gpt2, option, expected):
    _, whole = streamed(gpt2, "?", choices=["one\ntwo\n\nthree"], **{option: True})
    assert (whole.text, whole.finish_reason) == (expected, "stop")


def test_samples_stream_side_by_side(tiny):
    options = {"n": 3, "seed": 1, "logprobs": True}
    chunks = list(tiny.stream_generate("abc", **options))
    for number, whole in enumerate(tiny.generate("abc", **options)):
        assert_joins([chunk for chunk in chunks if chunk.sample == number], whole)


def test_async_streams(tiny):
    async def collect(seed):
        return [chunk async for chunk in tiny.astream_generate("abc", seed=seed, logprobs=True)]

    async def main():
        return await asyncio.gather(*map(collect, range(4)))

    for seed, chunks in enumerate(asyncio.run(main())):
        assert_joins(chunks, *tiny.generate("abc", seed=seed, logprobs=True))


@pytest.fixture
def gate(monkeypatch):
    """Holds the engine in its second step until it is set."""
    event, execute, steps = threading.Event(), Executor.execute, []

    def held(*arguments):
        assert not steps or event.wait(60)
        steps.append(None)
        return execute(*arguments)

    monkeypatch.setattr(Executor, "execute", held)
    yield event
    event.set()


def leave(generator):
    for _ in generator.stream_generate("abc", **LONG):
        break


def leave_async(generator):
    async def main():
        async for _ in generator.astream_generate("abc", **LONG):
            break

    asyncio.run(main())


def cancel_task(generator):
    async def main():
        stream = generator.astream_generate("abc", **LONG)
        await anext(stream)
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(anext(stream), 0.01)

    asyncio.run(main())


@pytest.mark.parametrize("way_out", [leave, leave_async, cancel_task])
def test_leaving_a_stream_stops_the_work(tiny, gate, way_out):
    before = idle(tiny).steps
    way_out(tiny)
    gate.set()
    assert idle(tiny).steps - before <= 2


def test_cancelled_futures_stop_and_can_be_waited_for(tiny, gate):
    before = idle(tiny).steps
    futures = tiny.submit(["abc"] * 600, **LONG)
    assert all(future.cancel() for future in futures)
    assert not wait(futures, timeout=60).not_done
    gate.set()
    tiny.generate("abc", max_new_tokens=1)
    assert idle(tiny).steps - before <= 3


def test_a_stream_is_checked_at_once_and_starts_when_read(tiny):
    with pytest.raises(ValueError, match="top_p"):
        tiny.stream_generate("abc", top_p=2)
    before = idle(tiny).rows
    stream = tiny.stream_generate("abc")
    tiny.generate("x", max_new_tokens=1)
    assert idle(tiny).rows == before + 1
    assert list(stream)


def test_a_failing_callback_fails_its_own_request(tiny):
    futures = tiny.submit(["a", "b"], on_chunk=lambda index, chunk: 1 / index)
    assert isinstance(futures[0].exception(), ZeroDivisionError)
    assert futures[1].result()[0].index == 1
    idle(tiny)


def test_closing_fails_streams_and_later_calls(gate):
    generator = on_cpu(TINY, speculate=False)
    stream = generator.stream_generate("abc", **LONG)
    next(stream)
    closing = threading.Thread(target=generator.close)
    closing.start()
    while generator.error is None:
        closing.join(0.001)
    gate.set()
    closing.join()
    for call in (lambda: list(stream), lambda: generator.generate("abc")):
        with pytest.raises(EngineError, match="closed"):
            call()
