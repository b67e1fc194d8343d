"""What tokenizer_config.json and its companions add to a vocabulary."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

ROLES = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")
_MATCHING = ("lstrip", "rstrip", "single_word", "normalized")


class Added(NamedTuple):
    """A token that is matched in the text as a whole, before the rest is split."""

    content: str
    special: bool = True
    id: int | None = None  # where the files say it must land
    matching: tuple[tuple[str, bool], ...] = ()


@dataclass
class Settings:
    roles: dict[str, str | None] = field(default_factory=dict)  # None: the model has no such token
    added: list[Added] = field(default_factory=list)
    chat_template: str | None = None
    options: dict[str, Any] = field(default_factory=dict)  # tokenizer_config.json as read

    def family(self, name: str) -> bool:
        """Whether the settings name transformers' tokenizer class for the model `name`."""
        return str(self.options.get("tokenizer_class")).startswith(f"{name}Tokenizer")

    def tokens(self) -> list[Added]:
        """Every token to add, in id order."""
        return self.added + [Added(token) for token in self.roles.values() if token]


def read_text(path: Path) -> str:
    return path.read_text(encoding="utf-8-sig")


def read_settings(folder: Path) -> Settings:
    def read(name: str) -> dict[str, Any]:
        path = folder / name
        try:
            return dict(json.loads(read_text(path))) if path.is_file() else {}
        except (TypeError, ValueError) as error:
            raise ValueError(f"{name} is not a JSON object ({error})") from error

    options = read("tokenizer_config.json")
    if "added_tokens_decoder" in options:
        added = [
            Added(
                entry["content"],
                entry.get("special", False),
                int(index),
                tuple((key, entry[key]) for key in _MATCHING if key in entry),
            )
            for index, entry in options["added_tokens_decoder"].items()
        ]
    else:
        options |= read("special_tokens_map.json")
        added = [Added(token, False, index) for token, index in read("added_tokens.json").items()]
    added.sort(key=lambda token: token.id or 0)
    for key in ("additional_special_tokens", "extra_special_tokens"):
        extra = options.get(key) or []
        tokens = extra.values() if isinstance(extra, dict) else extra
        added += [Added(_content(token)) for token in tokens]

    template = options.get("chat_template")
    if (folder / "chat_template.jinja").is_file():
        template = read_text(folder / "chat_template.jinja")
    elif isinstance(template, list):
        template = {entry["name"]: entry["template"] for entry in template}.get("default")
    roles = {role: _content(options[role]) for role in ROLES if role in options}
    return Settings(roles, added, template, options)


def _content(token: Any) -> Any:
    return token["content"] if isinstance(token, dict) else token


def check_place(token: Added, index: int | None) -> None:
    if token.id not in (None, index):
        raise ValueError(
            f"the settings give {token.content!r} id {token.id}, but it lands on {index}"
        )


def write_settings(folder: Path, settings: Settings, options: dict[str, Any]) -> None:
    config = {**settings.roles, "clean_up_tokenization_spaces": False, **options}
    if settings.chat_template is not None:
        config["chat_template"] = settings.chat_template
    (folder / "tokenizer_config.json").write_text(json.dumps(config, indent=2), encoding="utf-8")
