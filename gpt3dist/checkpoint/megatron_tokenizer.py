"""The tokenizer that a Megatron run trained with, which depends on the release as well as the type.

Megatron-LM 0.15 moved to megatron-core's tokenizers. They keep the old type names and give other
ids. `--legacy-tokenizer` brought the old ones back until 0.17.
"""

import functools
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from gpt3dist.checkpoint.megatron_settings import Args, refusal
from gpt3dist.checkpoint.megatron_versions import since_0_19
from gpt3dist.text import Tokenizer, has_tokenizer, load_tokenizer

_SENTENCEPIECE = ("SentencePieceTokenizer", "GPTSentencePieceTokenizer", "Llama2Tokenizer")
_HUGGING_FACE = ("HuggingFaceTokenizer", "HFTokenizer", "SFTTokenizer")
# For these the same vocabulary file gives different ids, so a supplied one is read likewise.
_SPECIAL_READERS = (*_SENTENCEPIECE, "Llama", "BertWordPiece", "TikTokenizer")
_FLAGS_OF_CORE_TOKENIZERS = (
    "tokenizer_sentencepiece_legacy",
    "tokenizer_metadata",
    "metadata_path",
    "sp_tokenizer_kwargs",
)
_TIKTOKEN_SPECIAL = ("<unk>", "<s>", "</s>", "<mask>", "<pad>", "<cls>", "<sep>")
_MOST_SPECIAL_TOKENS = 1 << 20


def tokenizer_fields(args: Args, step: Path, root: Path, rows: int) -> dict[str, Any]:
    """The fields of a Checkpoint that describe its tokenizer. The embedding has `rows` rows."""
    size = args.get("vocab_size") or 0
    if type(size) is not int or size < 0:
        raise refusal("vocab_size", size, "should be a positive integer")
    options: dict[str, Any]
    if args.get("tokenizer_type") == "NullTokenizer" and size:
        kind, options = None, {}
        size, loader = _null_tokenizer(args, step, rows)
        loader = _beside(step, root, None, {}) or loader
    else:
        kind, options = _reader(args, step)
        known = kind if str(kind).startswith((*_SPECIAL_READERS, "GPT2BPE")) else None
        loader = _beside(step, root, known, options) or _of_training(args, root, kind, options)
    for name, usual in {
        "tokenizer_metadata": None,  # it may name any class
        "metadata_path": None,
        "tokenizer_sentencepiece_ignore_extra_whitespaces": True,
    }.items():
        if loader and args.get(name) not in (None, usual):
            loader = functools.partial(_refuse, name, args[name])
    return {
        "tokenizer": loader,
        "tokenizer_kind": kind if str(kind).startswith(_SPECIAL_READERS) else None,
        # A supplied tokenizer keeps its own chat template.
        "tokenizer_options": {name: options[name] for name in options if name != "chat_template"},
        "padded_from": min(size, rows),
    }


def _refuse(name: str, value: object) -> Tokenizer:
    raise refusal(name, value, "is not supported; pass --tokenizer")


def _beside(
    step: Path, root: Path, kind: str | None, options: Args
) -> Callable[[], Tokenizer] | None:
    for folder in (step, step / "tokenizer", root, root / "tokenizer"):
        if has_tokenizer(folder):
            return functools.partial(load_tokenizer, folder, kind, **options)
    return None


def _of_training(
    args: Args, root: Path, kind: str | None, options: Args
) -> Callable[[], Tokenizer] | None:
    """The files that training named, if they are on this machine."""
    for name in ("tokenizer_model", "vocab_file"):
        path = root / str(args.get(name))
        if args.get(name) and os.access(path, os.R_OK) and (path.is_file() or has_tokenizer(path)):
            merges = root / args["merge_file"] if kind == "GPT2BPETokenizer" else None
            return functools.partial(load_tokenizer, path, kind, merges=merges, **options)
    return None


def _null_tokenizer(
    args: Args, step: Path, rows: int
) -> tuple[int, Callable[[], Tokenizer] | None]:
    """Its size and its loader. Before 0.18 its end id was an extra one, `vocab_size`."""
    size = args.get("tokenizer_vocab_size") or args["vocab_size"]
    if "null_tokenizer_eod_id" not in args and not since_0_19(args, step):
        size += 1
    size, end = min(size, rows), args.get("null_tokenizer_eod_id")
    if end is not None and (type(end) is not int or not 0 <= end < size):
        raise refusal("null_tokenizer_eod_id", end, f"is not one of its {size} ids")
    options: dict[str, Any] = {} if end is None else {"eos_token": str(end)}
    return size, functools.partial(
        load_tokenizer, None, "NullTokenizer", vocab_size=size - 1, **options
    )


def _reader(args: Args, step: Path) -> tuple[str | None, dict[str, Any]]:
    """The `kind` and the other arguments of `load_tokenizer`."""
    kind = args.get("tokenizer_type")
    if not isinstance(kind, str | None):
        raise refusal("tokenizer_type", kind)
    if "legacy_tokenizer" in args:
        core = not args["legacy_tokenizer"]
    else:
        core = any(flag in args for flag in _FLAGS_OF_CORE_TOKENIZERS) or bool(
            since_0_19(args, step)
        )
    spellings = ("special_tokens", "tokenizer_special_tokens", "tiktoken_special_tokens")
    special: Any = next(filter(None, map(args.get, spellings)), [])
    named = special if isinstance(special, dict) else {}  # SentencePiece's may be by role
    special = list(named.values() if named else special)
    options: dict[str, Any] = {}
    if core and args.get("chat_template"):
        options["chat_template"] = args["chat_template"]

    if kind == "TikTokenizer":
        options |= _tiktoken_options(args, special or _TIKTOKEN_SPECIAL[: None if core else 3])
    elif kind == "SFTTokenizer":
        options |= _sft_options(args)
    elif kind in _SENTENCEPIECE and core:
        appends = args.get("tokenizer_sentencepiece_legacy")
        appends = appends or (args.get("sp_tokenizer_kwargs") or {}).get("legacy")
        if not (appends and kind == "SentencePieceTokenizer" and not special):
            kind = "GPTSentencePieceTokenizer"  # no BOS, and a document ends with EOS
        if appends and special:
            options["add_tokens"] = special
            if end := named.get("eos_token", "<EOD>" if "<EOD>" in special else None):
                options["eos_token"] = end
    elif kind == "SentencePieceTokenizer" and args.get("vocab_extra_ids"):
        count = _count(args, "vocab_extra_ids", 0)
        options["add_tokens"] = [f"<extra_id_{index}>" for index in range(count)]
    elif kind in ("HuggingFaceTokenizer", "GPT2BPETokenizer") and core:
        if special:
            options["add_tokens"] = special
        if kind == "HuggingFaceTokenizer" and not _includes_special_tokens(args):
            options["add_special_tokens"] = False
    return "HuggingFaceTokenizer" if kind in _HUGGING_FACE else kind, options


def _includes_special_tokens(args: Args) -> bool:
    """Whether a text begins with BOS. By default it did not in 0.15 and 0.16, and does since."""
    if (given := (args.get("hf_tokenizer_kwargs") or {}).get("include_special_tokens")) is not None:
        return bool(given)
    if "tokenizer_hf_no_include_special_tokens" in args:
        return not args["tokenizer_hf_no_include_special_tokens"]
    return bool(args.get("tokenizer_hf_include_special_tokens", "legacy_tokenizer" not in args))


def _count(args: Args, name: str, default: int) -> int:
    count = args.get(name) or default
    if type(count) is not int or not 0 <= count <= _MOST_SPECIAL_TOKENS:
        raise refusal(name, count)
    return count


def _tiktoken_options(args: Args, special: Any) -> dict[str, Any]:
    count = _count(args, "tiktoken_num_special_tokens", 1000)
    return {
        "add_tokens": [*special, *(f"<SPECIAL_{index}>" for index in range(len(special), count))],
        "vocab_size": args.get("tokenizer_vocab_size", args.get("vocab_size")),
        "tiktoken_pattern": args.get("tiktoken_pattern") or "v2",
    }


def _sft_options(args: Args) -> dict[str, Any]:
    """All prompt formats but `default` replace the tokenizer's chat template with one in code."""
    name = args.get("sft_tokenizer_prompt_format") or args.get("tokenizer_prompt_format")
    if name in (None, "default") or args.get("chat_template"):
        return {}
    if name == "identity":
        return {"chat_template": "{{ messages | map(attribute='content') | join }}"}
    message = (
        "training took its chat template from sft_tokenizer_prompt_format, and the checkpoint "
        "does not hold it; pass --tokenizer with a folder that has the template"
    )
    return {"chat_template": f"{{{{ raise_exception({message!r}) }}}}"}
