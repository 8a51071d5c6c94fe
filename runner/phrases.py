"""Wording that messages share."""

import difflib
from collections.abc import Iterable, Sequence
from datetime import UTC, datetime


def count(number: int, noun: str, plural: str | None = None) -> str:
    return f"{number:,} {noun if number == 1 else plural or noun + 's'}"


def some(names: Sequence[str], most: int = 5) -> str:
    rest = len(names) - most
    return ", ".join(names[:most]) + (f" and {rest:,} more" if rest > 0 else "")


def suggest(typed: str, known: Iterable[str], most: int = 3) -> str:
    """A sentence that offers the nearest known names, with its leading space, or nothing."""
    by_folded = {name.casefold(): name for name in known}
    near = difflib.get_close_matches(typed.casefold(), by_folded, n=most)
    return f" Did you mean {' or '.join(by_folded[name] for name in near)}?" if near else ""


def duration(seconds: float) -> str:
    if 0 < seconds < 0.05:
        return "<0.1 s"
    if seconds < 60:
        return f"{seconds:.1f}".removesuffix(".0") + " s"
    minutes, rest = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    parts = ((hours, "h"), (minutes, "min"), (0 if hours else rest, "s"))
    return " ".join(f"{amount} {unit}" for amount, unit in parts if amount)


def ago(seconds: float) -> str:
    if seconds < 60:
        return "<1 min ago"
    if seconds < 2 * 3600:
        return f"{int(seconds / 60)} min ago"
    return f"{int(seconds / 3600)} h ago" if seconds < 2 * 86400 else f"{int(seconds / 86400):,} days ago"


def size(byte_count: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if byte_count < 1000:
            return f"{byte_count:.1f}".removesuffix(".0") + f" {unit}"
        byte_count /= 1000
    return f"{byte_count:,.1f}".removesuffix(".0") + " TB"


def timestamp(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")
