"""One commit of a Hugging Face repository, in huggingface_hub's cache.

Importing the client takes 0.2 s, so a model that is already cached is found without it, through
the cache's documented layout. That layout does not say which files a commit has, so the list is
kept beside it: without one, a file that was never fetched looks like one that does not exist.
"""

import contextlib
import glob
import json
import logging
import os
import re
import uuid
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gpt3dist.errors import CheckpointError

log = logging.getLogger("gpt3dist")

_COMMIT = re.compile(r"[0-9a-f]{40}")
_PATIENCE = 10.0  # seconds for the Hub's first answer, as in huggingface_hub


@dataclass(frozen=True)
class Snapshot:
    name: str
    folder: Path  # named after the commit
    files: frozenset[str]  # all that the commit has, fetched or not

    def missing(self, files: Iterable[str]) -> list[str]:
        return sorted(file for file in set(files) if not (self.folder / file).exists())

    def fetch(self, files: Iterable[str]) -> None:
        if not (wanted := self.missing(files)):
            return
        from huggingface_hub import snapshot_download

        with _explained(self.name, f"downloading {wanted[0]}"):
            patterns = [glob.escape(file) for file in wanted]
            snapshot_download(self.name, revision=self.folder.name, allow_patterns=patterns)
        for file in self.missing(wanted):  # the client falls back on its cache in silence
            raise CheckpointError(f"{file} of {self.name} is not cached, and could not be fetched")

    def read_json(self, file: str) -> dict[str, Any]:
        """Empty if the commit has no such file."""
        if file not in self.files:
            return {}
        self.fetch([file])
        try:
            return dict(json.loads((self.folder / file).read_bytes()))
        except (ValueError, TypeError, RecursionError) as error:
            raise CheckpointError(f"{file} of {self.name} is not a JSON object") from error


def open_snapshot(name: str, revision: str = "main") -> Snapshot:
    """A cached branch or tag stays at its cached commit, and the Hub is not asked again."""
    if not revision or {"", ".", ".."} & {*revision.split("/")}:
        raise CheckpointError(f"revision must be a branch, a tag or a commit, not {revision!r}")
    commit = cached_commit(name, revision)
    if commit and (files := _saved_list(name, commit)) is not None:
        return Snapshot(name, _folder(name, commit), files)
    try:
        return _listed(name, revision, commit)
    except CheckpointError:
        if not commit or not (folder := _folder(name, commit)).is_dir():
            raise
    files = frozenset(str(file.relative_to(folder)) for file in folder.rglob("*") if file.is_file())
    known_absent = _repository(name) / ".no_exist" / commit / "generation_config.json"
    if (
        "config.json" in files
        and "generation_config.json" not in files
        and not known_absent.exists()
    ):
        log.warning(
            "the cached %s has no generation_config.json, and Hugging Face cannot be asked "
            "whether it should",
            name,
        )
    return Snapshot(name, folder, files)


def cached_commit(name: str, revision: str) -> str | None:
    if _COMMIT.fullmatch(revision):
        return revision
    try:
        commit = (_repository(name) / "refs" / revision).read_text().strip()
    except (OSError, ValueError):
        return None
    return commit if _COMMIT.fullmatch(commit) else None


def _repository(name: str) -> Path:
    from huggingface_hub import constants

    return (
        Path(constants.HF_HUB_CACHE, "models--" + name.replace("/", "--")).expanduser().absolute()
    )


def _folder(name: str, commit: str) -> Path:
    return _repository(name) / "snapshots" / commit


def _list_file(name: str, commit: str) -> Path:
    return _repository(name) / "gpt3dist" / f"{commit}.json"


def _saved_list(name: str, commit: str) -> frozenset[str] | None:
    try:
        return frozenset(json.loads(_list_file(name, commit).read_bytes())["files"])
    except (OSError, ValueError, TypeError, KeyError):
        return None


def _listed(name: str, revision: str, cached: str | None) -> Snapshot:
    from huggingface_hub import list_repo_files, model_info

    at = f" at revision {revision}" if revision != "main" else ""
    with _explained(name, "asking Hugging Face for it", at):
        fetched = cached and _folder(name, cached).is_dir()
        commit = model_info(name, revision=cached if fetched else revision, timeout=_PATIENCE).sha
        if not commit or not _COMMIT.fullmatch(commit):
            raise ValueError(f"it answered with the commit {commit!r}")
        files = list_repo_files(name, revision=commit)
    with contextlib.suppress(OSError):  # a read-only cache may still hold all that is needed
        _replace(_list_file(name, commit), json.dumps({"files": files}))
        if commit not in (revision, cached):
            _replace(_repository(name) / "refs" / revision, commit)
    return Snapshot(name, _folder(name, commit), frozenset(files))


def _replace(path: Path, text: str) -> None:
    """At once, since every rank of a torchrun launch may be doing the same."""
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f".{uuid.uuid4().hex}")
    try:
        scratch.write_text(text)
        os.replace(scratch, path)
    finally:
        scratch.unlink(missing_ok=True)


@contextlib.contextmanager
def _explained(name: str, action: str, at: str = "") -> Iterator[None]:
    from huggingface_hub import errors

    try:
        yield
    except errors.GatedRepoError as error:
        raise CheckpointError(
            f"{name} is gated: accept its terms on Hugging Face and run `hf auth login`"
        ) from error
    except errors.RepositoryNotFoundError as error:
        raise CheckpointError(
            f"{name} is neither a local path nor a Hugging Face model; check the spelling, "
            "or run `hf auth login` if it is private"
        ) from error
    except errors.RevisionNotFoundError as error:
        raise CheckpointError(f"Hugging Face does not have {name}{at}") from error
    except (AttributeError, TypeError, ImportError):  # the client's own fault
        raise
    except Exception as error:  # which HTTP library's errors it raises depends on its release
        reason = str(error).strip().partition("\n")[0] or type(error).__name__
        raise CheckpointError(
            f"{name} is not a local path, and {action} failed ({reason})"
        ) from error
