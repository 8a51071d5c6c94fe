"""Finds a parse cache that was made from exactly this code and these settings, and keeps new ones."""

import contextlib
import gzip
import json
import os
import zlib
from dataclasses import dataclass
from pathlib import Path

import msgspec

from runner.logs.masking import Mask
from runner.outcome import RunError
from runner.project.names import CACHE_FILE, PREPARED_FOLDER
from runner.records import digest
from runner.settings import Settings
from runner.state.request import Setup, differences, flags_digest
from runner.store import Store
from runner.store.base import ABSENT, Conflict
from runner.store.documents import FORMAT

PREPARED_FACTS = "prepared.json"


def cache_key(settings: Settings, setup: Setup) -> dict[str, str]:
    # Seeds are cached with their absolute paths.
    key = msgspec.structs.asdict(setup) | {"path": digest(str(settings.project_dir))}
    del key["selection"]
    return key | {"flags": flags_digest(settings)}


@dataclass(frozen=True)
class Lookup:
    # Where the cache came from, or why there is none.
    origin: str
    path: Path | None = None
    data: bytes | None = None


@dataclass(frozen=True)
class Prepared:
    """What `prepare` found, as its file holds it."""

    fingerprint: str
    key: dict[str, str]
    python_models: bool
    # False when the parse was left to the first run.
    parsed: bool
    # dbt would accept a cache with a changed byte.
    cache_checksum: int | None
    format: int = FORMAT


def find_prepared(project_dir: Path, key: dict[str, str]) -> Lookup:
    folder = project_dir / PREPARED_FOLDER
    damaged = Lookup("what `dbt-runner prepare` left is damaged")
    if not os.path.isfile(folder / PREPARED_FACTS):  # noqa: PTH113 - pathlib raises for an unreadable folder.
        return Lookup("`dbt-runner prepare` has not run")
    try:
        prepared = msgspec.json.decode((folder / PREPARED_FACTS).read_bytes(), type=Prepared)
        if prepared.cache_checksum is None:
            return Lookup("`dbt-runner prepare` kept none")
        if changed := differences(prepared.key, key):
            return Lookup(f"{changed} changed since `dbt-runner prepare`")
        if zlib.crc32((folder / CACHE_FILE).read_bytes()) != prepared.cache_checksum:
            return damaged
    except (OSError, ValueError, RecursionError, msgspec.DecodeError):
        return damaged
    return Lookup("the prepared project", path=folder / CACHE_FILE)


class ParseCache:
    """Nothing here can fail a run: without a cache, dbt parses."""

    def __init__(self, project_dir: Path, key: dict[str, str], store: Store) -> None:
        self._project_dir = project_dir
        self._key = key
        self._store = store
        self.can_keep = store.remembers
        # New code replaces the cache of the old.
        self._name = f"cache/{digest(key | {'code': None})}.gz"
        self._generation = ABSENT
        self._header = json.dumps({"format": FORMAT, "key": digest(key)}).encode() + b"\n"

    def find(self) -> Lookup:
        prepared = find_prepared(self._project_dir, self._key)
        if prepared.path or not self.can_keep:
            return prepared
        with contextlib.suppress(RunError, OSError, EOFError, zlib.error):
            stored = self._store.read(self._name)
            self._generation = stored.generation if stored else ABSENT
            if stored and stored.data.startswith(self._header):
                return Lookup("the store", data=gzip.decompress(stored.data[len(self._header) :]))
        return Lookup(f"{prepared.origin}, and the store has none for this code and these settings")

    def keep(self, data: bytes, mask: Mask) -> None:
        if not mask.occurs_in(data):
            with contextlib.suppress(RunError, Conflict):
                self._store.write(self._name, self._header + gzip.compress(data, compresslevel=1), self._generation)
