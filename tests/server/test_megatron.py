import pytest
import requests

END = "<|endoftext|>"


def test_megatrons_own_client_reads_results_and_errors(client, tiny):
    def ask(prompt, count):
        body = {"prompts": [prompt], "tokens_to_generate": count}
        reply = requests.put(f"{client.url}/api", json=body)
        return reply.json()["text"][0] if reply.status_code == 200 else reply.json()["message"]

    assert ask("The tide", 5).startswith("The tide")
    assert "tokens_to_generate is 5000" in ask("The tide", 5000)


@pytest.mark.parametrize(
    ("fields", "options"),
    [
        ({"top_k": 1}, {"temperature": 0}),
        ({"top_k": 5, "temperature": 2}, {"top_k": 5, "temperature": 2}),
        ({"top_p": 0.0, "unknown": 1}, {}),
        ({"top_p": 0.9, "top_p_decay": 0.5, "top_p_bound": 0.2},) * 2,
    ],
)
def test_sampling_equals_the_api(client, tiny, fields, options):
    prompts = ["a", "a much longer prompt"]
    status, reply = client.put(
        prompts=prompts, tokens_to_generate=9, random_seed=3, logprobs=True, **fields
    )
    assert status == 200 and reply.keys() == {"text", "segments", "tokens", "logprobs"}
    wanted = tiny.generate(prompts, max_new_tokens=9, seed=3, logprobs=True, **options)
    for i, (prompt, completion) in enumerate(zip(prompts, wanted, strict=True)):
        assert reply["text"][i] == prompt + completion.text
        assert len(reply["segments"][i]) == len(prompt) + 9
        assert reply["logprobs"][i] == tiny.score(prompt)[0].logprobs + completion.logprobs


def test_the_completions_route(client, tiny):
    body = {"prompt": [*b"hi"], "max_tokens": 4, "temperature": 0, "seed": -1, "top_p": 0}
    [choice] = client.ask("POST", "/completions", body | {"echo": True})[1]["choices"]
    [found] = tiny.generate("hi", max_new_tokens=4, temperature=0, logprobs=True)
    assert choice["text"] == f"hi{found.text}"
    logprobs = [None, *tiny.score("hi")[0].logprobs, *found.logprobs]
    assert choice["logprobs"]["token_logprobs"] == logprobs


def test_scoring_and_add_bos(client, tiny):
    _, reply = client.put(prompts=["hi", ""], tokens_to_generate=0, logprobs=True, add_BOS=True)
    assert reply == {
        "text": [f"{END}hi", END],
        "segments": [[END, "h", "i"], [END]],
        "tokens": [[256, *b"hi"], [256]],
        "logprobs": [tiny.score([[256, *b"hi"]])[0].logprobs, []],
    }
    assert client.put(prompts=["hi"], tokens_to_generate=1)[1]["logprobs"] is None


def test_beams_end_at_the_stop_token_and_are_not_padded(client, tiny):
    stop = tiny.generate("beam", temperature=0, max_new_tokens=1)[0].tokens[0]
    options = {"beam_width": 3, "length_penalty": -0.5}
    _, reply = client.put(prompts=["beam"], tokens_to_generate=8, stop_token=stop, **options)
    wanted = tiny.generate(
        "beam", max_new_tokens=8, n=3, ignore_eos=True, stop_token_ids=[stop], **options
    )
    assert wanted[0].finish_reason == "eos"
    assert reply["text"] == ["beam" + beam.text for beam in wanted]
    assert reply["scores"] == [beam.score for beam in wanted]


def test_the_token_that_stops_a_row_is_kept(chat_client):
    def text(**fields):
        prompts = ["Shopping list:\n1. Eggs\n2."]
        return chat_client.put(prompts=prompts, tokens_to_generate=12, top_k=1, **fields)[1]["text"]

    [whole], [line] = text(), text(stop_on_eol=True)
    assert whole.startswith(line) and line != whole
    assert line.endswith("\n") and line.count("\n") == 3


@pytest.mark.parametrize("fields", [{"top_k": 1}, {"beam_width": 1}])
def test_prevent_newline_after_colon(chat_client, fields):
    def following(prevent):
        body = {"prompts": ["A:\nx\nB:\ny\nC:\nz\nD:"], "prevent_newline_after_colon": prevent}
        return chat_client.put(tokens_to_generate=1, **body, **fields)[1]["segments"][0][-1]

    assert following(False) == "\n" != following(True)


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"prompts": []}, "prompts"),
        ({"prompts": "a"}, "prompts"),
        ({"prompts": [1]}, "prompts"),
        ({"prompts": ["a"] * 129}, "128"),
        ({"prompts": [""]}, "add_BOS"),
        ({"prompts": ["a", "\ud800"]}, "prompt 1"),
        ({"prompts": ["a", "b"], "beam_width": 2}, "one prompt"),
        ({"max_len": 3}, "tokens_to_generate"),
        ({"tokens_to_generate": 0}, "logprobs"),
        ({"tokens_to_generate": None}, "tokens_to_generate"),
        ({"tokens_to_generate": 1024}, "context of 1024"),
        ({"temperature": 0}, "temperature"),
        ({"temperature": float("nan")}, "temperature"),
        ({"top_k": 1001}, "top_k"),
        ({"top_k": 2, "top_p": 0.5}, "top_p"),
        ({"top_p_decay": 0.5}, "top_p_decay"),
        ({"top_p": 0.5, "top_p_bound": 0.0}, "top_p_bound"),
        ({"random_seed": -1}, "random_seed"),
        ({"no_log": 1}, "no_log"),
        ({"beam_width": 0}, "beam_width"),
        ({"beam_width": 2, "stop_token": 257}, "stop_token"),
    ],
)
def test_refusals_name_their_cause(client, fields, named):
    status, reply = client.put(**{"prompts": ["a"], **fields})
    assert status == 400 and reply.keys() == {"message"} and named in reply["message"]


def test_our_options_are_honoured_or_refused(client, tiny):
    ask = {"prompts": ["a"], "tokens_to_generate": 3, "add_BOS": True}
    others = [token for token in range(tiny.config.vocab_size) if token != ord("b")]
    assert client.put(**ask, suppress_tokens=others)[1]["text"] == ["<|endoftext|>abbb"]
    assert client.put(**ask, skip_special_tokens=True)[1]["text"][0].startswith("a")
    status, reply = client.put(**ask, max_new_tokens=3)
    assert status == 400 and "max_new_tokens" in reply["message"]
