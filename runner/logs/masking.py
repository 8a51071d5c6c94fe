"""Keeps secret values out of logs, records and alerts."""

import dataclasses
import json
import re
import threading
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar, get_args
from urllib.parse import quote

import msgspec

from runner.project.names import SECRET_PREFIX
from runner.project.plan import Reason
from runner.records import digest

T = TypeVar("T")

_MASK = "*****"
# Programs read these fields, and the kind in a node's id. They hold only our own words, and so give no secret away.
_OWN_FIELDS = ("outcome", "status", "counts", "started_at", "finished_at", "run_id", "reused_from")
# dbt must read these back, and makes them itself, so a secret is in one only by chance.
_DBTS_FIELDS = {
    "dbt_schema_version": re.compile(r"https://schemas\.getdbt\.com/.*"),
    "dbt_version": re.compile(r"\d[\w.]*"),
    "checksum": re.compile(r"[0-9a-f]{64}"),
} | dict.fromkeys(
    (
        "generated_at",
        "invocation_started_at",
        "run_started_at",
        "started_at",
        "completed_at",
        "max_loaded_at",
        "snapshotted_at",
    ),
    re.compile(r"\d{4}-\d\d-\d\d[T ][\d:.+Z-]+"),
)
_DBTS_MACRO = re.compile(r"macro\.dbt(_bigquery|_duckdb)?\.")
_NODE = re.compile(
    r"(?P<kind>model|seed|snapshot|function|test|unit_test|source|exposure|saved_query|operation|step)\.\w+\..+"
)


class Mask:
    """Masks values before they are serialised, since a secret such as `3` would corrupt finished JSON."""

    def __init__(self) -> None:
        self._spellings: set[str] = set()
        self._pattern: re.Pattern[str] | None = None
        self._seals: dict[str, str] = {}
        self._alike: dict[str, dict[str, int]] = {}
        self._numbering = threading.Lock()

    def add(self, secrets: Iterable[str]) -> None:
        for secret in filter(None, (secret.strip() for secret in secrets)):
            self._spellings |= {secret, json.dumps(secret)[1:-1], repr(secret)[1:-1]}
            # As it stands in JSON that quotes a message which already escaped it.
            self._spellings.add(json.dumps(repr(secret)[1:-1])[1:-1])
            # As it stands in the YAML of dbt's command line.
            self._spellings |= {secret.replace("'", "''"), json.dumps(secret.replace("'", "''"))[1:-1]}
            self._spellings.add(quote(secret, safe="", errors="surrogateescape"))
            # Warehouses and dbt change the case of names.
            self._spellings |= {secret.lower(), secret.upper()} if len(secret) >= 8 else set()
            # Printed output arrives line by line, so a key file is never seen whole.
            self._spellings |= {line.strip() for line in secret.splitlines() if len(line.strip()) >= 8}
        if self._spellings:
            longest_first = sorted(self._spellings, key=len, reverse=True)
            self._pattern = re.compile("|".join(map(re.escape, longest_first)))

    def add_named(self, values: Mapping[str, object]) -> None:
        secrets = {name: str(value).strip() for name, value in values.items() if name.startswith(SECRET_PREFIX)}
        self.add(secrets.values())
        for name, value in secrets.items():
            cases = {f"\0{name} lower\0": value.lower(), f"\0{name} upper\0": value.upper()} if len(value) >= 8 else {}
            self._seals |= cases | {f"\0{name}\0": value} if value else {}

    def seal(self, name: str) -> str:
        """For a name that must come back whole from the store. A secret in it becomes its variable's name."""
        return _respell(name, {value: seal for seal, value in self._seals.items()})

    def unseal(self, name: str) -> str:
        return _respell(name, self._seals)

    def __call__(self, value: Any) -> Any:
        """For the runner's own values, which keep their types and the names of their fields.

        A dict is taken for a record with fields. One that is itself a field's value has names for its keys.
        """
        if self._pattern is None:
            return value
        if isinstance(value, str):
            return self._name(value) if _NODE.fullmatch(value) else self._text(value)
        if isinstance(value, list | tuple):
            return [self(item) for item in value]
        if isinstance(value, dict):
            return {field: self._field(field, item) for field, item in value.items()}
        if isinstance(value, msgspec.Struct):
            return type(value)(**self(msgspec.structs.asdict(value)))
        if dataclasses.is_dataclass(value) and not isinstance(value, type):
            return type(value)(**self(vars(value)))
        return value

    def _field(self, field: str, value: Any) -> Any:
        if field in _OWN_FIELDS or (field == "reason" and value in get_args(Reason)):
            return value
        return {key: self(item) for key, item in self.keys(value).items()} if isinstance(value, dict) else self(value)

    def keys(self, mapping: Mapping[str, T]) -> dict[str, T]:
        """The same values, all of them, under masked keys."""
        masked = {}
        for key, item in mapping.items():
            name = self._name(key)
            while name != key and (name in mapping or name in masked):
                name += "*"
            masked[name] = item
        return masked

    def in_json(self, data: bytes) -> bytes:
        """For dbt's artifacts, in which any key may hold a secret. Each mask is tagged, for `restore_json`."""
        if not self.occurs_in(data):
            return data
        artifact = json.loads(data)
        # Masking these would show what the secret is, and make all code look modified.
        public = " ".join(macro for macro in artifact.get("macros", ()) if _DBTS_MACRO.match(macro))

        def mask(value: Any) -> Any:
            if isinstance(value, dict):
                return dict((k, item) if _is_dbts(k, item) else (mask(k), mask(item)) for k, item in value.items())
            if isinstance(value, str):
                return self._text(value, lambda found: found if found in public else self._tagged(found))
            return list(map(mask, value)) if isinstance(value, list) else value

        return json.dumps(mask(artifact)).encode()

    def restore_json(self, data: bytes) -> bytes:
        """Puts back this run's value of each variable that it has too. Any other stays masked."""
        values = {_tag(seal): json.dumps(value)[1:-1] for seal, value in self._seals.items()}
        return _respell(data.decode(), values).encode()

    def _tagged(self, spelling: str) -> str:
        seals = [seal for seal, value in self._seals.items() if value == spelling]
        return _tag(min(seals)) if seals else self._name(spelling)

    def in_bytes(self, data: bytes) -> bytes:
        return self._text(data.decode(errors="surrogateescape")).encode(errors="surrogateescape")

    def occurs_in(self, data: bytes) -> bool:
        return any(spelling.encode(errors="surrogateescape") in data for spelling in self._spellings)

    def _text(self, text: str, stand_in: Callable[[str], str] = lambda _: _MASK) -> str:
        if self._pattern is None:
            return text
        kept = node.end("kind") if (node := _NODE.fullmatch(text)) else 0
        return self._pattern.sub(lambda found: stand_in(found[0]) if found.end() > kept else found[0], text)

    def _name(self, name: str) -> str:
        """Names that mask alike are numbered, and each keeps its number in all that this run writes."""
        if (masked := self._text(name)) == name:
            return name
        with self._numbering:
            alike = self._alike.setdefault(masked, {})
            number = alike.setdefault(name, len(alike) + 1)
        return masked if number == 1 else f"{masked}#{number}"


def _is_dbts(key: str, value: object) -> bool:
    return key in _DBTS_FIELDS and isinstance(value, str) and bool(_DBTS_FIELDS[key].fullmatch(value))


def _tag(seal: str) -> str:
    """From the variable's name alone, since anything made from the value would let a reader test guesses."""
    return f"{_MASK}{digest(seal)[:8]}*"


def _respell(text: str, spellings: Mapping[str, str]) -> str:
    pattern = "|".join(map(re.escape, sorted(spellings, key=len, reverse=True)))
    return re.sub(pattern, lambda found: spellings[found[0]], text) if spellings else text
