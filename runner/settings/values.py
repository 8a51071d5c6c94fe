"""Reads values as people type them. A ValueError's text follows `NAME='value' ` in the message."""

import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec

from runner.store.location import Location

_SECONDS = {"": 1, "s": 1, "sec": 1, "second": 1, "m": 60, "min": 60, "minute": 60}
_SECONDS |= {"h": 3600, "hr": 3600, "hour": 3600, "d": 86400, "day": 86400}
_AMOUNT = r"(\d+(?:\.\d+)?)\s*([a-z]*)\s*"
_SHORTEST_LEASE = 5
_DEPLOYED = '{"trigger": "gs://BUCKET/ready", "select": "tag:daily"}'
YES = ("true", "t", "yes", "y", "on", "1")
NO = ("false", "f", "no", "n", "off", "0")
_OF_A_JOB = ("trigger", "command", "select", "exclude", "selector", "nodes", "upstream", "upstream_stop")
# These are dbt's own, and leave out part of what a selection would build.
FILTERS = ("resource_types", "exclude_resource_types", "event_time_start")


def tidy(text: str) -> str:
    """Drop the space around a value, and the quotes that an env file or cmd.exe leaves on it."""
    text = text.strip()
    if len(text) >= 2 and text[0] == text[-1] and text[0] in "'\"" and text[0] not in text[1:-1]:
        return text[1:-1].strip()
    return text


def boolean(text: str) -> bool:
    if text.lower() in YES:
        return True
    if text.lower() in NO:
        return False
    raise ValueError("is not a yes or a no. Use true or false")


def positive_integer(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise ValueError("is not a count. Use a whole number from 1 up")
    return int(text)


def seconds(text: str) -> float:
    lowered = text.lower()
    parts = [(amount, unit[:1] + unit[1:].removesuffix("s")) for amount, unit in re.findall(_AMOUNT, lowered)]
    # `ms` must not pass for minutes, nor `1h30` for an hour and thirty seconds.
    ambiguous = re.search(r"\d\s*ms", lowered) or (len(parts) > 1 and not all(unit for _, unit in parts))
    if ambiguous or re.sub(_AMOUNT, "", lowered) or any(unit not in _SECONDS for _, unit in parts):
        raise ValueError("is not a duration. Write it like 90, 90s, 30m or 1h30m")
    return sum(float(amount) * _SECONDS[unit] for amount, unit in parts)


def lease_seconds(text: str) -> float:
    if (value := seconds(text)) < _SHORTEST_LEASE:
        raise ValueError(f"leaves no time to renew the lock. Use {_SHORTEST_LEASE}s or more")
    return value


def byte_count(text: str) -> int:
    found = re.fullmatch(r"(\d+(?:\.\d+)?)\s*(?:([kmgtp])(i?)b?|b|bytes)?", text.lower().replace("_", ""))
    if not found or not float(found[1]):
        raise ValueError("is not a size above zero. Write it like 500GB, 1.5TiB or a plain number of bytes")
    power = "kmgtp".index(found[2]) + 1 if found[2] else 0
    return int(float(found[1]) * (1024 if found[3] else 1000) ** power)


def webhook(text: str) -> str:
    if not re.fullmatch(r"(?i)https?://[^\s/?#]+\S*", text):
        raise ValueError("is not a web address. Give the whole URL, starting with https://")
    return text


def one_of(*choices: str) -> Callable[[str], str]:
    def choose(text: str) -> str:
        if text.lower() not in choices:
            raise ValueError(f"is not known. Use {', '.join(choices[:-1])} or {choices[-1]}")
        return text.lower()

    return choose


def terms(text: str) -> tuple[str, ...]:
    found = tuple(text.split())
    for term in found:
        if "" in term.split(","):
            raise ValueError(
                "has a comma with no term beside it. Separate terms with a space to take them all (a b); "
                "a comma with no space takes only what they share (tag:x,tag:y)"
            )
        if any(re.fullmatch(r"[@+]*(\d*\+\d*)*", part) for part in term.split(",")):
            raise ValueError(f"has the bare operator {term}. Write it against a name, with no space: +orders")
    return found


def names(text: str) -> tuple[str, ...]:
    """Separated by spaces or commas, or as a JSON list."""
    found = tuple(re.findall(r"""[^\s,\[\]"'`]+""", text))
    if wrong := [name for name in found if not re.fullmatch(r"\w+", name)]:
        raise ValueError(f"has {wrong[0]!r}, which is not a column's name. Give plain names, such as _loaded_at")
    return found


def json_list(text: str, complaint: str) -> list[str]:
    try:
        return msgspec.convert(json.loads(text), list[str])
    except (ValueError, msgspec.ValidationError):
        raise ValueError(complaint) from None


def unique_ids(text: str) -> tuple[str, ...]:
    complaint = "is not a list of unique ids. Separate them with spaces, or give a JSON list"
    if not (ids := json_list(text, complaint) if text.startswith("[") else text.replace(",", " ").split()):
        raise ValueError(complaint)
    return tuple(ids)


def dbt_vars(text: str) -> dict[str, Any]:
    import yaml

    example = 'Write a mapping such as {"day": "2026-01-31"}'
    try:
        parsed = yaml.safe_load(text.replace("\t", " ") if text.startswith("{") else text)
    except (yaml.YAMLError, ValueError) as error:
        raise ValueError(f"is not valid YAML or JSON ({getattr(error, 'problem', error)}). {example}") from None
    if not isinstance(parsed, dict) or not all(isinstance(name, str) for name in parsed):
        raise ValueError(f"is not a mapping of names to values. {example}")
    for name, value in parsed.items():
        if value is None and re.search("[:=]", name):
            raise ValueError(f"makes {name!r} a name with no value. Put a colon and a space after the name")
    return parsed


def deployed(text: str) -> dict[str, str]:
    """The texts of a job's own settings, by name."""
    # Most records are JSON, and an idle run should not have to import a YAML parser.
    try:
        record = json.loads(text)
    except ValueError:
        record = dbt_vars(text)
    known = (*_OF_A_JOB, "target", "vars", "defer", "full_refresh", "before", "after", "env", "variables", *FILTERS)
    if not isinstance(record, dict) or not record.keys() <= set(known):
        raise ValueError(f"is not a mapping of {', '.join(known)}. Write it like {_DEPLOYED}")
    for name in ("trigger", "before", "after"):
        if isinstance(record.get(name), list):
            record[name] = json.dumps(record[name], default=str) if record[name] else None
    if isinstance(record.get("vars"), dict):
        record["vars"] = json.dumps(record["vars"], default=str, ensure_ascii=False) if record["vars"] else ""
    for name in ("env", "variables"):
        if not isinstance(record.get(name) or {}, dict):
            raise ValueError(f'has no mapping under {name}. Write it like "{name}": {{"NAME": "value"}}')
    record |= {f"env.{name}": value or "" for name, value in (record.pop("env", None) or {}).items()}
    if record.get("variables") is not None:
        record["variables"] = json.dumps(record["variables"] or {}, default=str)
    for name in ("defer", "full_refresh"):
        boolean(str(record.get(name) or False))
    return {
        name: " ".join(map(str, value)) if isinstance(value, list) else str(value)
        for name, value in record.items()
        if value is not None
    }


def folder(text: str) -> Path:
    path = Path(text).expanduser().resolve()
    if not path.is_dir():
        raise ValueError("is not a folder. Give the path of one that exists")
    return path


def store(text: str) -> Location | None:
    if "*" in text:
        raise ValueError("has a wildcard. Give one folder")
    return None if text.lower() == "none" else Location.parse(text).as_folder()
