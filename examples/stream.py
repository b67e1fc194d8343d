"""Print a sample as it is generated, from a model split over two processes."""

from gpt3dist import Generator

PROMPT = "The tide went out"

with Generator("openai-community/gpt2", tp=2) as generator:
    print(PROMPT, end="")
    for chunk in generator.stream_generate(PROMPT, top_p=0.9, seed=1, max_new_tokens=40):
        print(chunk.text, end="", flush=True)
    print()
