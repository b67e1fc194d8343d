"""What tokenizer_config.json and its companions add to a vocabulary."""

import json
from collections.abc import Container
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

ROLES = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")
_MATCHING = ("lstrip", "rstrip", "single_word", "normalized")
_EXTRA = ("additional_special_tokens", "extra_special_tokens", "model_specific_special_tokens")
_MISTRAL_TYPES = ("mistral", "mistral3", "ministral", "pixtral", "voxtral")
_CHAT_KEYS = ("split_special_tokens", "chat_control_tokens", "sanitize_control_tokens")

# Every key of tokenizer_config.json that transformers knows is in one of these three. As there,
# any other key that ends in "_token" and holds text names a special token.
HONOURED = {
    *(*ROLES, *_EXTRA, *_CHAT_KEYS, "added_tokens_decoder", "chat_template", "tokenizer_class"),
    *("add_bos_token", "add_eos_token", "add_prefix_space", "legacy", "fix_mistral_regex"),
    *("do_lower_case", "strip_accents", "tokenize_chinese_chars"),
}
# Each with the values that ask for nothing. Refused where tokenizer.json does not settle them.
UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    "sp_model_kwargs": ({},),
    "special_tokens_pattern": ("none",),
    "never_split": ([],),
    "do_basic_tokenize": (True,),
}
HARMLESS = {
    # Batches, padding and truncation: a prompt is never padded or cut.
    *("max_len", "model_max_length", "max_length", "stride", "model_input_names"),
    *("padding_side", "pad_to_multiple_of", "pad_token_type_id", "return_token_type_ids"),
    *("truncation_side", "truncation_strategy", "trim_offsets"),
    *("token_type_ids_pattern", "token_type_ids_include_special_tokens"),
    # Rewriting or parsing decoded text: results are the model's text as it is.
    *("errors", "clean_up_tokenization_spaces", "response_schema", "response_template"),
    "clean_up_tokenization_spaces_for_bpe_even_though_it_will_corrupt_output",
    # Read only by a class's own methods: its built-in system prompt, and infilling.
    *("use_default_system_prompt", "fill_token"),
    # Where the files came from, and which of transformers' classes wraps them.
    *("name_or_path", "backend", "files_loaded", "verbose", "processor_class", "auto_map"),
    *("is_local", "local_files_only", "init_inputs", "vocab", "merges", "vocab_file"),
    *("tokenizer_file", "gguf_file", "unk_id"),
}


class Added(NamedTuple):
    """A token that is matched in the text as a whole, before the rest is split."""

    content: str
    special: bool = True
    id: int | None = None  # where the files say it must land
    matching: tuple[tuple[str, bool], ...] = ()


@dataclass
class TokenizerSettings:
    roles: dict[str, str | None] = field(default_factory=dict)  # None: the model has no such token
    added: list[Added] = field(default_factory=list)
    chat_template: str | None = None
    options: dict[str, Any] = field(default_factory=dict)  # tokenizer_config.json as read
    fixes_mistral_regex: bool = False
    # Version 1 job records hash a tokenizer that was read without the `recent` settings.
    omit_recent: bool = False
    used_recent: bool = False

    def family(self, *names: str) -> bool:
        """Whether the settings name transformers' tokenizer class for one of these models."""
        prefixes = tuple(f"{name}Tokenizer" for name in names)
        return str(self.options.get("tokenizer_class")).startswith(prefixes)

    def recent(self, key: str, default: Any) -> Any:
        """A setting that changes the saved tokenizer, and that a job's fingerprint leaves out."""
        value = self.options.get(key)
        if self.omit_recent or value is None or value == default:
            return default
        self.used_recent = True
        return value

    def named_tokens(self) -> dict[str, str]:
        """The special tokens that a chat template can use as variables, such as `eos_token`."""
        named = {k: v for k, v in self.options.items() if k.endswith("_token")}
        for key in _EXTRA:
            named |= self.options[key] if isinstance(self.options.get(key), dict) else {}
        contents = {key: _content(token) for key, token in (named | self.roles).items()}
        return {k: v for k, v in contents.items() if v and isinstance(v, str) and k not in HARMLESS}

    def tokens(self, known: Container[str] = ()) -> list[Added]:
        """Every token to add, in id order. `known` are those that the vocabulary's file adds."""
        tokens = self.added + [Added(token) for token in self.roles.values() if token]
        tokens += [_added(entry["content"], entry) for entry in self._flagged_entries(known)]
        listed = {token.content for token in tokens}
        others = [t for t in self.named_tokens().values() if t not in listed and t not in known]
        if others and not self.omit_recent:
            self.used_recent = True
            tokens += map(Added, others)
        return tokens

    def _flagged_entries(self, known: Container[str]) -> list[dict[str, Any]]:
        """Special tokens that are written as objects with `lstrip`, `rstrip` or `single_word`."""
        found = []
        for key in (*ROLES, *_EXTRA):
            value = self.options.get(key)
            for entry in value if isinstance(value, list) else [value]:
                if not (isinstance(entry, dict) and any(map(entry.get, _MATCHING[:3]))):
                    continue
                name = entry.get("content")
                if name and isinstance(name, str) and name not in known and self.recent(key, None):
                    found.append(entry)
        return found


def read_text(path: Path) -> str:
    return path.read_text(encoding="utf-8-sig")


def read_settings(folder: Path) -> TokenizerSettings:
    try:
        return _read_settings(folder)
    except (AttributeError, KeyError, TypeError) as error:
        raise ValueError(f"tokenizer_config.json has a malformed entry ({error!r})") from error


def _read_settings(folder: Path) -> TokenizerSettings:
    def read(name: str) -> dict[str, Any]:
        path = folder / name
        try:
            return dict(json.loads(read_text(path))) if path.is_file() else {}
        except RecursionError:
            raise ValueError(f"{name} is nested too deeply") from None
        except (TypeError, ValueError) as error:
            raise ValueError(f"{name} is not a JSON object ({error})") from error

    options = read("tokenizer_config.json")
    if "added_tokens_decoder" in options:
        added = [
            _added(entry["content"], entry, bool(entry.get("special")), int(index))
            for index, entry in options["added_tokens_decoder"].items()
        ]
    else:
        options |= read("special_tokens_map.json")
        added = [Added(token, False, index) for token, index in read("added_tokens.json").items()]
    added.sort(key=lambda token: token.id or 0)
    for key in _EXTRA[:2]:
        extra = options.get(key) or []
        tokens = extra.values() if isinstance(extra, dict) else extra
        added += [Added(_content(token)) for token in tokens]

    template = options.get("chat_template")
    if (folder / "chat_template.jinja").is_file():
        template = read_text(folder / "chat_template.jinja")
    elif isinstance(template, list):
        template = {entry["name"]: entry["template"] for entry in template}.get("default")
    roles = {role: _content(options[role]) for role in ROLES if role in options}
    texts = [token.content for token in added] + [*(options.get("chat_control_tokens") or ())]
    for text in (*texts, *(text for text in (*roles.values(), template) if text is not None)):
        if not isinstance(text, str):
            raise TypeError(f"{type(text).__name__} in place of text")
    added = [token for token in added if token.content]
    fixes = bool(options.get("fix_mistral_regex")) and _has_faulty_regex(read("config.json"))
    return TokenizerSettings(roles, added, template, options, fixes)


def _has_faulty_regex(config: dict[str, Any]) -> bool:
    """Where `fix_mistral_regex` acts. Users pass it to any model, and transformers saves it."""
    major = str(config.get("transformers_version") or 0).partition(".")[0]
    return config.get("model_type") in _MISTRAL_TYPES and int(major) < 5


def check_supported(settings: TokenizerSettings, file: Path, families: tuple[str, ...]) -> None:
    """For a vocabulary without a tokenizer.json, whose splitting rules are in its class's code.

    `families` are those whose rules the reader of `file` has.
    """
    remedy = "save a tokenizer.json with transformers' AutoTokenizer, and put it beside this file"
    for key, idle in UNSUPPORTED.items():
        if (value := settings.options.get(key)) not in (None, *idle):
            raise NotImplementedError(
                f"tokenizer_config.json sets {key}={value!r}, which is not supported; {remedy}"
            )
    name = settings.options.get("tokenizer_class")
    generic = name in (None, "TokenizersBackend", "SentencePieceBackend")
    if not (generic or settings.family("PreTrained", *families)):
        raise NotImplementedError(
            f"tokenizer_class {name!r} is not supported for {file.name}; {remedy}"
        )


def _content(token: Any) -> Any:
    return token.get("content", token) if isinstance(token, dict) else token


def _added(content: str, entry: Any, special: bool = True, index: int | None = None) -> Added:
    matching = tuple((key, bool(entry[key])) for key in _MATCHING if entry and key in entry)
    return Added(content, special, index, matching)


def check_place(token: Added, index: int | None) -> None:
    if token.id not in (None, index):
        raise ValueError(
            f"the settings give {token.content!r} id {token.id}, but it lands on {index}"
        )


def write_settings(folder: Path, settings: TokenizerSettings, options: dict[str, Any]) -> None:
    config = {**settings.roles, "clean_up_tokenization_spaces": False, **options}
    if settings.chat_template is not None:
        config["chat_template"] = settings.chat_template
    config |= {key: token for key, token in settings.named_tokens().items() if key not in ROLES}
    config |= {key: settings.options[key] for key in _CHAT_KEYS if settings.options.get(key)}
    (folder / "tokenizer_config.json").write_text(json.dumps(config, indent=2), encoding="utf-8")
