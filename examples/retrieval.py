"""Answer from a catalogue: beams may spell only its entries, and each entry comes once."""

from gpt3dist import Generator

# Each entry continues the prompt, so it starts with a space.
# A tuple is compiled once, and then found again at no cost.
CITIES = ["Paris", "Rome", "Tokyo", "Kyoto", "New York", "New Delhi", "Mexico City", "Cairo"]
CATALOGUE = tuple(f" {city}" for city in CITIES)
HEADER = (  # shared by the prompts, so it is computed once
    "Landmark: Big Ben\nCity: London\n"
    "Landmark: the Brandenburg Gate\nCity: Berlin\n"
    "Landmark: the Kremlin\nCity: Moscow\n"
)
QUERIES = ["the Eiffel Tower", "the Vatican", "Times Square"]

with Generator("openai-community/gpt2") as generator:
    [newline] = generator.encode("\n")
    hits = generator.beam_search(
        [f"{HEADER}Landmark: {query}\nCity:" for query in QUERIES],
        choices=CATALOGUE,
        n=3,
        ignore_eos=True,  # an entry is closed by a newline, as in the header
        stop_token_ids=[newline],
    )
    for hit in hits:
        print(f"{hit.score:6.2f}  {QUERIES[hit.index]}:{hit.text}")
