"""Find the three likeliest ways to finish each of two sentences."""

from gpt3dist import Generator

PROMPTS = ["The best thing about the sea is", "Every morning the baker"]

with Generator("openai-community/gpt2") as generator:
    for beam in generator.beam_search(PROMPTS, beam_width=6, n=3, stop=".", max_new_tokens=16):
        print(f"{beam.score:6.2f}  {PROMPTS[beam.index]}{beam.text}")
