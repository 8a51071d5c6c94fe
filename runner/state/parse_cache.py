"""What a parse cache is good for, and the one that `prepare` left."""

import os
import zlib
from dataclasses import dataclass
from pathlib import Path

import msgspec

from runner.project.names import CACHE_FILE, PREPARED_FOLDER
from runner.records import digest
from runner.settings import Settings
from runner.state.request import Setup, differences, flags_digest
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
