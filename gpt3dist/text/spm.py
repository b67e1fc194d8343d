"""SentencePiece models, run by the sentencepiece library as they were in training."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from sentencepiece import SentencePieceProcessor

from gpt3dist.text.settings import Added, Settings, check_place
from gpt3dist.text.tokenizer import Tokenizer

# normalizer_spec {add_dummy_prefix: false, remove_extra_whitespaces: false}. Joining two
# serialized protocol buffers merges them, and the later values win.
_KEEP_SPACES = b"\x1a\x04\x18\x00\x20\x00"


class SentencePieceTokenizer(Tokenizer):
    """`kind` picks one of Megatron's variants; the default is LLaMA's, with BOS in front."""

    def __init__(self, path: Path, settings: Settings, kind: str | None) -> None:
        self._proto = path.read_bytes()
        self._model = model = SentencePieceProcessor(model_proto=self._proto)
        self._bare = SentencePieceProcessor(model_proto=self._proto + _KEEP_SPACES)
        size = model.get_piece_size()
        self._ids = {piece: n for n, piece in enumerate(model.id_to_piece(list(range(size))))}

        own = {"bos": model.bos_id(), "eos": model.eos_id(), "unk": model.unk_id()}
        for role, index in own.items():
            settings.roles.setdefault(f"{role}_token", self._name(index))
        if kind == "SentencePieceTokenizer":
            self._add_megatron_tokens(settings)
        controls = [Added(piece) for piece, n in self._ids.items() if model.is_control(n)]
        self._added: dict[str, bool] = {}  # whether each is special
        for token in controls + settings.tokens():
            check_place(token, self._ids.setdefault(token.content, len(self._ids)))
            self._added[token.content] = token.special or self._added.get(token.content, False)
        longest_first = sorted(self._added, key=len, reverse=True)
        self._splitter = re.compile(f"({'|'.join(map(re.escape, longest_first))})")

        self.vocab_size = len(self._ids)
        self.drops_first_space = model.normalize("a").startswith("▁")
        super().__init__(settings)
        megatron = kind in ("SentencePieceTokenizer", "GPTSentencePieceTokenizer")
        begins = settings.options.get("add_bos_token", True) and not megatron
        self._prefix = [self.bos_id] if begins and self.bos_id is not None else []
        self._legacy = bool(settings.options.get("legacy"))

    def _name(self, index: int) -> str | None:
        return self._model.id_to_piece(index) if index >= 0 else None

    def _add_megatron_tokens(self, settings: Settings) -> None:
        model = self._model
        pad = self._name(model.pad_id()) or "<PAD>"
        bos = self._name(model.bos_id()) or "<BOS>"
        eos = self._name(model.eos_id()) or "<EOS>"
        settings.added[:0] = map(Added, ("<CLS>", "<SEP>", "<EOD>", "<MASK>", pad, bos, eos))
        settings.roles |= {"bos_token": bos, "eos_token": "<EOD>"}

    def token_id(self, token: str) -> int | None:
        return self._ids.get(token)

    def encode_continuations(self, texts: list[str]) -> list[list[int]]:
        return self._bare.encode(texts)

    def _encode(self, text: str, special: bool) -> list[int]:
        ids = list(self._prefix) if special else []
        for place, part in enumerate(self._splitter.split(text)):  # odd places are added tokens
            if place % 2:
                ids.append(self._ids[part])
            else:
                ids += (self._model if place == 0 or self._legacy else self._bare).encode(part)
        return ids

    def _pieces(self) -> list[bytes]:
        def spell(piece: str, index: int) -> bytes:
            if self._added.get(piece):
                return b""
            if index < self._model.get_piece_size() and self._model.is_byte(index):
                return bytes.fromhex(piece[3:5])  # <0xE2>
            return piece.replace("▁", " ").encode()

        return [spell(piece, index) for piece, index in self._ids.items()]

    def added_texts(self) -> Iterable[str]:
        return self._added

    def _save(self, folder: Path) -> dict[str, Any]:
        (folder / "tokenizer.model").write_bytes(self._proto)
        return {
            "tokenizer_class": "PreTrainedTokenizerFast",  # LLaMA's class assumes BPE
            "add_bos_token": bool(self._prefix),
            "add_eos_token": False,
            "add_prefix_space": self.drops_first_space,
            "legacy": self._legacy,
            "added_tokens_decoder": {
                self._ids[text]: {"content": text, "special": special, "normalized": False}
                for text, special in self._added.items()
            },
        }
