"""Reads the triggers that a job waits for, and those that it writes."""

import json
import re
from pathlib import Path

from runner.location import Location
from runner.markers import sign_of_data
from runner.settings.values import tidy
from runner.trigger_set import TriggerSet, is_exact

_EXAMPLE = '["gs://BUCKET/a.done", "gs://BUCKET/b.done"]'


def texts(text: str) -> list[str]:
    """The distinct items of a JSON list, in order, or else the one text."""
    if not text.startswith("["):
        return [text]
    try:
        items = json.loads(text)
    except ValueError:
        items = None
    if not isinstance(items, list) or not all(isinstance(item, str) for item in items):
        raise ValueError(f"is not a JSON list of names. Write it with double quotes, like {_EXAMPLE}")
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
