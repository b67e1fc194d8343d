"""A job's input file, as numbered rows of text."""

import hashlib
import os
import re
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from gpt3dist.arguments import one_of
from gpt3dist.jobs.fields import split_fields

FORMATS = ("auto", "jsonl", "text")
MAX_ROW_CHARACTERS = 4_000_000
_KEPT_CHARACTERS = 4096  # of a row over the limit, in which to look for its id

_OTHER_KINDS = {
    (b"\x1f\x8b", b"\x28\xb5\x2f\xfd", b"\xfd7zXZ", b"BZh91AY"): "is compressed; unpack it first",
    (b"PK\x03\x04",): "is a zip archive or a spreadsheet; save its prompts as JSON Lines or text",
    (b"PAR1\x15",): "is a Parquet file; save its prompts as JSON Lines",
    (b"%PDF-",): "is a PDF; save its prompts as JSON Lines or text",
    (b"\xff\xfe", b"\xfe\xff"): "is UTF-16 text; save it as UTF-8",
}
_AS_TEXT = "pass --format text to take each line as a prompt"
_NUMERIC = re.compile(r'\d|"\d+"')  # the JSON text of an id that a line number could be taken for
_NUMERIC_ID = re.compile(rf'"id"\s*:\s*(?:{_NUMERIC.pattern})')


class Row(NamedTuple):
    number: int  # from 0; blank lines are not rows
    line: int  # from 1
    text: str
    too_long: bool = False  # then `text` is only its start


class Source:
    """Reads the file once to check, count and identify it, and again for `rows`."""

    def __init__(self, path: Path, format: str) -> None:
        one_of("format", format, FORMATS)
        if not stat.S_ISREG(path.stat().st_mode):
            raise ValueError(f"{path} is not a plain file, which a job needs in order to resume")
        self.path, self._stamp = path, self._stamp_of(path)
        with path.open("rb") as file:
            self._check_start(file.read(4096))
            file.seek(0)
            self.digest = hashlib.file_digest(file, "sha256").hexdigest()
        self.count = sum(1 for _ in self.rows())
        self.format = self._recognised() if format == "auto" else format
        if self.format == "jsonl" and self.count:
            self._check_json()
        self.has_numeric_ids = self.format == "jsonl" and any(map(_has_numeric_id, self.rows()))

    def rows(self) -> Iterator[Row]:
        # Bytes that are not UTF-8 become surrogates, and fail their row alone.
        with self.path.open(encoding="utf-8-sig", errors="surrogateescape") as file:
            number = line = 0
            while text := file.readline(MAX_ROW_CHARACTERS + 1):
                line += 1
                too_long = len(text) > MAX_ROW_CHARACTERS and text[-1] != "\n"
                rest = text
                while too_long and rest and rest[-1] != "\n":
                    rest = file.readline(MAX_ROW_CHARACTERS)
                text = text.lstrip("\ufeff")  # files joined with cat keep their marks
                if too_long or text.strip():
                    kept = text[:_KEPT_CHARACTERS] if too_long else text.removesuffix("\n")
                    yield Row(number, line, kept, too_long)
                    number += 1

    def check_unchanged(self) -> None:
        if self._stamp_of(self.path) != self._stamp:
            raise ValueError(
                f"{self.path} changed while the job was running; put it back and run again"
            )

    @staticmethod
    def _stamp_of(path: Path) -> tuple[int, int, int]:
        status = os.stat(path)
        return status.st_ino, status.st_size, status.st_mtime_ns

    def _check_start(self, start: bytes) -> None:
        for signatures, complaint in _OTHER_KINDS.items():
            if start.startswith(signatures):
                raise ValueError(f"{self.path} {complaint}")
        if start.count(0) > 2:
            raise ValueError(f"{self.path} holds binary data or UTF-16, not UTF-8 text")

    def _first(self) -> str:
        return next((row.text for row in self.rows()), "").strip()

    def _recognised(self) -> str:
        suffix, first = self.path.suffix.lower(), self._first()
        if suffix in (".csv", ".tsv"):
            raise ValueError(f"{self.path} is a table; save it as JSON Lines, or {_AS_TEXT}")
        looks_like_json = first.startswith(('{"', '{ "', '[{"')) or first in ("{", "[")
        return "jsonl" if looks_like_json or suffix in (".jsonl", ".ndjson", ".json") else "text"

    def _check_json(self) -> None:
        """One good row is enough; bad ones among them become error rows."""
        usable, first = any(map(_is_usable, self.rows())), self._first()
        if first == "[" or (not usable and (first == "{" or first.startswith("["))):
            problem = "is a JSON document, not JSON Lines; `jq -c '.[]'` puts a row on each line"
        elif usable:
            return
        elif (fields := split_fields(first)).is_object:
            problem = f'has no row with a "prompt" field; its first has {list(fields.written)[:8]}'
        else:
            problem = f'has no line like {{"prompt": "..."}}: {fields.problem}; {_AS_TEXT}'
        raise ValueError(f"{self.path} {problem}")


def _is_usable(row: Row) -> bool:
    """It runs, or its error row explains more than a refusal of the file could."""
    if row.too_long:
        return row.text.lstrip().startswith("{")
    fields = split_fields(row.text)
    return fields.is_object and ("prompt" in fields.written or fields.problem is not None)


def _has_numeric_id(row: Row) -> bool:
    """The search is only a quick filter: it also finds an "id" inside another field."""
    if not _NUMERIC_ID.search(row.text):
        return False
    return bool(_NUMERIC.match(split_fields(row.text).written.get("id", "")))
