"""Tokenizers and incremental decoding. Nothing here imports torch or transformers."""

from gpt3dist.text.detokenizer import Detokenizer
from gpt3dist.text.loading import byte_tokenizer, has_tokenizer, load_tokenizer
from gpt3dist.text.tokenizer import Tokenizer

__all__ = ["Detokenizer", "Tokenizer", "byte_tokenizer", "has_tokenizer", "load_tokenizer"]
