"""The triggers that a job waits for, and which objects each of them stands for."""

import functools
import json
import re
from dataclasses import dataclass

from runner.location import Location

DEFAULT_STORE = "_dbt_runner/"
_WILDCARDS = {"*": "[^/]*", "**": ".*", "**/": "(?:.*/)?"}


@dataclass(frozen=True)
class TriggerSet:
    """All of them must be present. They are distinct and sorted, so that two spellings are one job."""

    locations: tuple[Location, ...]

    @property
    def id(self) -> str:
        """What the store's keys are made from."""
        names = [str(location) for location in self.locations]
        return names[0] if len(names) == 1 else json.dumps(names)

    def __str__(self) -> str:
        return " and ".join(map(str, self.locations))


def is_exact(trigger: Location) -> bool:
    return bool(trigger.path) and "*" not in trigger.path and not trigger.path.endswith("/")


def is_in_store(uri: str, store: Location | None) -> bool:
    return bool(store and uri.startswith(str(store))) or f"/{DEFAULT_STORE}" in uri


def matches(trigger: Location, uri: str, store: Location | None) -> bool:
    if is_exact(trigger):
        return uri == str(trigger)
    base = uri.rpartition("/")[2]
    # Dot files keep a folder alive, or are uploads that are still being written.
    hidden = base.startswith(".") and not trigger.path.rpartition("/")[2].startswith(".")
    placeholder = not base or base.endswith("_$folder$")
    return bool(_pattern(str(trigger)).fullmatch(uri)) and not (hidden or placeholder or is_in_store(uri, store))


@functools.cache
def _pattern(text: str) -> re.Pattern[str]:
    parts = re.split(r"(\*\*/?|\*)", text + "**" if text.endswith("/") else text)
    return re.compile("".join(_WILDCARDS.get(part) or re.escape(part) for part in parts), re.DOTALL)
