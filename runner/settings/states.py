"""Finds a store's address where dbt expects a folder of artifacts."""

import itertools
from pathlib import Path

from runner.outcome import Refused
from runner.settings import values
from runner.settings.options import RawSettings, dbt_spellings
from runner.store.location import Location


def stored_states(raw: RawSettings) -> dict[str, Location]:
    """By dbt's flag."""
    found = {}
    for flag in ("--state", "--defer-state"):
        text = value_of(flag, raw)
        is_local_store = (Path(text) / "history").is_dir() and not (Path(text) / "manifest.json").exists()
        if text and ("://" in text or is_local_store):
            try:
                found[flag] = Location.parse(text).as_folder()
            except ValueError as problem:
                raise Refused(f"{flag} {text!r} {problem}.") from None
    return found


def defers(raw: RawSettings) -> bool:
    flags = [word for word in raw.dbt_args if word in ("--defer", "--no-defer")]
    return flags[-1] == "--defer" if flags else _from_variable("--defer", raw).lower() in values.YES


def defers_to_store(raw: RawSettings) -> bool:
    return defers(raw) and bool(stored_states(raw))


def value_of(flag: str, raw: RawSettings) -> str:
    """Of one of dbt's own flags, or else of its variable."""
    words = [part for word in raw.dbt_args for part in (word.split("=", 1) if word.startswith("--") else [word])]
    given = [value for name, value in itertools.pairwise(words) if name == flag]
    return given[-1] if given else _from_variable(flag, raw)


def _from_variable(flag: str, raw: RawSettings) -> str:
    variable = "DBT_" + flag[2:].upper().replace("-", "_")
    return next(filter(None, (values.tidy(raw.env.get(name, "")) for name in dbt_spellings(variable))), "")
