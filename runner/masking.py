"""Keeps secret values out of logs, records and alerts."""

import json
import re
from collections.abc import Iterable, Mapping
from typing import Any
from urllib.parse import quote

SECRET_PREFIX = "DBT_ENV_SECRET"
_MASK = "*****"


class Mask:
    """Masks values before they are serialised, since a secret such as `3` would corrupt finished JSON."""

    def __init__(self) -> None:
        self._spellings: set[str] = set()
        self._pattern: re.Pattern[str] | None = None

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
        self.add(str(value) for name, value in values.items() if name.startswith(SECRET_PREFIX))

    def __call__(self, value: Any) -> Any:
        if self._pattern is None:
            return value
        if isinstance(value, str):
            return self._pattern.sub(_MASK, value)
        if isinstance(value, dict):
            return {key: self(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self(item) for item in value]
        return value

    def in_json(self, data: bytes) -> bytes:
        return json.dumps(self(json.loads(data))).encode() if self.occurs_in(data) else data

    def occurs_in(self, data: bytes) -> bool:
        return any(spelling.encode(errors="surrogateescape") in data for spelling in self._spellings)
