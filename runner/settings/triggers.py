"""The triggers that a job waits for and those that it writes: how they are read, and which objects they stand for."""

import functools
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from runner.project.plan import reachable
from runner.settings.values import json_list, tidy
from runner.store.location import Location
from runner.store.markers import sign_of_data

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


def overlaps(one: Location, other: Location) -> bool:
    """Some name may match both."""
    left, right = ([*re.findall(r"(?s)\*\*/?|.", _spelled_out(str(each))), ""] for each in (one, other))

    def further(at: tuple[int, int]) -> Iterator[tuple[int, int]]:
        (i, j), a, b = at, left[at[0]], right[at[1]]
        # A wildcard may end here, or stand for the other's next character.
        for wild, rest, moves in ((a, b, ((i + 1, j), (i, j + 1))), (b, a, ((i, j + 1), (i + 1, j)))):
            if wild in _WILDCARDS:
                yield from moves if rest and (wild, rest) != ("*", "/") else moves[:1]
        if a and a == b:
            yield i + 1, j + 1

    return (len(left) - 1, len(right) - 1) in reachable([(0, 0)], further)


def _spelled_out(text: str) -> str:
    return text + "**" if text.endswith("/") else text


@functools.cache
def _pattern(text: str) -> re.Pattern[str]:
    parts = re.split(r"(\*\*/?|\*)", _spelled_out(text))
    return re.compile("".join(_WILDCARDS.get(part) or re.escape(part) for part in parts), re.DOTALL)


_EXAMPLE = '["gs://BUCKET/a.done", "gs://BUCKET/b.done"]'


def texts(text: str) -> list[str]:
    """The distinct items of a JSON list, in order, or else the one text."""
    if not text.startswith("["):
        return [text]
    items = json_list(text, f"is not a JSON list of names. Write it with double quotes, like {_EXAMPLE}")
    if not all(map(tidy, items)):
        raise ValueError("has a blank name, which an empty template often causes. Fill it in, or remove it")
    # Each of several flags may itself be a list.
    return sorted({each for item in items for each in texts(tidy(item))})


def triggers(text: str) -> TriggerSet | None:
    locations = _distinct([_trigger(each) for each in texts(text)])
    return TriggerSet(locations) if locations else None


def next_triggers(text: str) -> tuple[Location, ...]:
    return _distinct([_marker(each) for each in texts(text)])


def _distinct(locations: list[Location]) -> tuple[Location, ...]:
    return tuple(sorted(set(locations), key=str))


def _trigger(text: str) -> Location:
    if unknown := re.search(r"[?\[\]{}]", text):
        raise ValueError(f"has {unknown[0]}, which is no wildcard here. Use * within a name, and ** across folders")
    location = _one_location(text)
    if _is_unmarked_folder(text, location):
        raise ValueError("is a folder. End it with / to take each file in it as a trigger")
    return location


def _marker(text: str) -> Location:
    location = _one_location(text)
    if re.search(r"[?\[\]{}]", text) or not is_exact(location) or _is_unmarked_folder(text, location):
        raise ValueError("has a wildcard or a folder. Name the one object to write, such as gs://BUCKET/orders.done")
    if sign := sign_of_data(location.path, 0, is_named_exactly=True):
        raise ValueError(f"names what a job would refuse as data: {sign}. Use a name like _READY or orders.done")
    return location


def _one_location(text: str) -> Location:
    if re.search(r"(?i)[\s,;]gs://", text):
        raise ValueError(f"has more than one location. Give several as a JSON list, like {_EXAMPLE}")
    location = Location.parse(text)
    if not location.path and not text.endswith("/"):
        raise ValueError("names a bucket but no object. Add the object's name: gs://BUCKET/NAME")
    return location


def _is_unmarked_folder(text: str, location: Location) -> bool:
    return not location.bucket and not text.endswith(("/", "\\")) and Path(location.path).is_dir()
