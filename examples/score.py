"""Rank sentences by perplexity, and show the token in each that surprises the model most."""

from gpt3dist import Generator

SENTENCES = ["The cat sat on the mat.", "The cat sat on the theorem.", "Mat the on sat cat the."]

with Generator("openai-community/gpt2") as generator:
    for sentence, score in zip(SENTENCES, generator.score(SENTENCES), strict=True):
        _, token = min(zip(score.logprobs, score.tokens[1:], strict=True))
        print(f"{score.perplexity:8.1f}  {sentence:30}{generator.tokenizer.decode([token])!r}")
