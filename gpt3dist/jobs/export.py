"""A finished job's lines as a CSV, TSV or Parquet table, with a row for each result."""

import csv
import hashlib
import itertools
import json
import re
from collections.abc import Iterator
from decimal import Decimal
from pathlib import Path
from typing import Any

from gpt3dist.jobs.fields import MISSING, split_fields, unused_name
from gpt3dist.jobs.output import JobFiles, Output, replace_file
from gpt3dist.jobs.readers import import_pyarrow
from gpt3dist.jobs.task import LINE_START

_FORMATS = {".csv": "csv", ".tsv": "tsv", ".parquet": "parquet"}

# Of the fields that Completion and Score have, these come first.
_LEADING = ("rank", "text", "choice", "score", "perplexity", "finish_reason")
_ROW_GROUP_ROWS, _ROW_GROUP_CHARACTERS = 16384, 16 << 20  # held while Parquet is written
# A spreadsheet runs a cell that begins like this as a formula, unless it is only a number.
_FORMULA = re.compile(r"(?!\s*[+-][0-9]+([.,][0-9]+)?\Z)(\s*[-=+@]|[\t\r])")
_encode = json.JSONEncoder(ensure_ascii=False).encode

Key = tuple[bool, str]  # whether a column is a result's rather than the input's, and its name


def table_format(output: Path, overwrite: bool) -> str | None:
    """The format that the output's name asks for, or None for JSON Lines."""
    format = _FORMATS.get(output.suffix.lower())
    if format and output.exists():
        if not output.is_file():
            raise ValueError(f"{output} is not a plain file, which a job needs in order to resume")
        with output.open("rb") as file:
            holds_lines = file.read(len(LINE_START)) == LINE_START
        if holds_lines and not overwrite and JobFiles.of(output).record.exists():
            return None  # a job that is under way keeps its format, whatever its name
    if format == "parquet":
        import_pyarrow(output)
    return format


def check_replaceable(out: Output) -> list[str]:
    """The SHA-256 of the table that is there, if any. Raises unless the job wrote exactly that."""
    table = out.files.output
    if not (table.exists() and table.stat().st_size):
        return []
    known = (out.saved or {}).get("tables")
    if not isinstance(known, list) or (digest := _sha256(table)) not in known:
        raise ValueError(
            f"{table} exists, and is not as this job wrote it; move it away, or pass --overwrite "
            "to replace it and start again"
        )
    return [digest]


def export_table(out: Output, format: str) -> None:
    """The record names the old table and the new one, since a kill can leave either."""
    partial = out.files.partial
    try:
        _write_table(out.path, partial, format)
        tables = sorted({*check_replaceable(out), _sha256(partial)})
        if out.saved and out.record.exists():
            out.amend(out.saved | {"tables": tables}, out.marks())
        replace_file(partial, out.files.output)
    finally:
        partial.unlink(missing_ok=True)


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _write_table(lines: Path, table: Path, format: str) -> None:
    """Reads `lines` twice: for the columns and their types, then for the values."""
    kinds: dict[Key, set[str]] = {(False, "id"): set()}
    for row in _rows(lines):
        for key, value in row.items():
            kinds.setdefault(key, set()).add(_kind(value))
    results = [name for name in _LEADING if (True, name) in kinds]
    results += [name for own, name in kinds if own and name not in (*_LEADING, "error")]
    names: dict[Key, str] = {}
    taken = {*results, "tokens", "logprobs", "error"}
    for own, name in kinds:
        if not own:
            others = {*taken, *names.values(), *(x for _, x in kinds)}
            names[own, name] = unused_name(name, others) if name in taken else name
    names |= {(True, name): name for name in (*results, "error")}
    rows = ([row.get(key) for key in names] for row in _rows(lines))
    if format == "parquet":
        _write_parquet(table, {name: kinds.get(key, set()) for key, name in names.items()}, rows)
    else:
        _write_csv(table, "\t" if format == "tsv" else ",", [*names.values()], rows)


def _rows(lines: Path) -> Iterator[dict[Key, str]]:
    """Values are JSON text, so that those from the input stay as they were written."""
    with lines.open(encoding="utf-8", newline="\n") as file:
        for line in file:
            fields = split_fields(line).written
            results, error = fields.pop("completions", "[]"), fields.pop("error", None)
            row = {(False, name): x for name, x in fields.items() if x not in MISSING}
            if error:
                yield row | {(True, "error"): error}
            for rank, result in enumerate(json.loads(results), 1):
                result["rank"] = rank if result.pop("index", None) is not None else None
                yield row | {(True, k): _encode(x) for k, x in result.items() if x is not None}


def _kind(value: str) -> str:
    """The Arrow type that holds this JSON value without changing it."""
    if value in ("true", "false"):
        return "bool"
    if re.fullmatch(r"-?[0-9]{1,19}", value) and abs(int(value)) < 2**63:
        return "int64"
    if re.fullmatch(r"-?[0-9][0-9.e+-]*", value) and repr(float(value)) == value:
        return "float64"
    return "string"


def _text(value: str) -> str:
    """UTF-8 has no surrogates, which JSON can name."""
    text = json.loads(value) if value.startswith('"') else value
    return text if text.isascii() else text.encode(errors="backslashreplace").decode()


def _write_csv(path: Path, delimiter: str, names: list[str], rows: Iterator[list[Any]]) -> None:
    def cell(value: str | None) -> Any:
        if value is None:
            return None
        if _kind(value) in ("int64", "float64"):
            return Decimal(value)  # which the writer does not quote
        text = _text(value)
        return f"'{text}" if _FORMULA.match(text) else text

    # Excel takes a file without a byte-order mark for the local code page. Quoting all text keeps
    # a cell whole where the locale's separator is a semicolon.
    with path.open("w", encoding="utf-8-sig", newline="") as file:
        writer = csv.writer(file, delimiter=delimiter, quoting=csv.QUOTE_NONNUMERIC)
        header = [_encode(name) for name in names]
        writer.writerows(map(cell, row) for row in itertools.chain([header], rows))


def _write_parquet(path: Path, kinds: dict[str, set[str]], rows: Iterator[list[Any]]) -> None:
    """A column whose values differ in type holds them as text."""
    arrow = import_pyarrow(path)
    types = {name: next(iter(x)) if len(x) == 1 else "string" for name, x in kinds.items()}
    lists = {"tokens": arrow.list_(arrow.int32()), "logprobs": arrow.list_(arrow.float64())}
    types = {name: lists.get(name, kind) for name, kind in types.items()}
    schema = arrow.schema([(_text(_encode(name)), kind) for name, kind in types.items()])
    converters = [_text if kind == arrow.string() else json.loads for kind in schema.types]
    with arrow.parquet.ParquetWriter(path, schema) as writer:
        while group := _row_group(rows):
            columns = [
                [None if value is None else convert(value) for value in column]
                for convert, column in zip(converters, zip(*group, strict=True), strict=True)
            ]
            writer.write_table(arrow.table(columns, schema=schema))


def _row_group(rows: Iterator[list[Any]]) -> list[list[Any]]:
    group, characters = [], 0
    for row in itertools.islice(rows, _ROW_GROUP_ROWS):
        group.append(row)
        if (characters := characters + sum(map(len, filter(None, row)))) > _ROW_GROUP_CHARACTERS:
            break
    return group
