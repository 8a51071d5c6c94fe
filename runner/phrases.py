"""Wording that messages share, and the price of bytes."""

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


USD_PER_TIB = 6.25
WHAT_IT_COUNTS = (
    "Every query job that dbt saw finish, including hooks and the extra queries of a model. Failed and cancelled "
    f"jobs, loads, Python models and storage are not counted. The estimate is the US on-demand list price, "
    f"${USD_PER_TIB} per TiB, before the free tier; it does not apply under reservations. Under a row access policy "
    "BigQuery hides what a job billed. The whole size of each table that it read is then counted, and the figure says "
    "“at most”."
)


def at_most(is_bound: object) -> str:
    """What stands before a figure that may be a bound."""
    return "at most " if is_bound else ""


def estimated_usd(bytes_billed: float) -> float:
    return round(bytes_billed / 2**40 * USD_PER_TIB, 6)


def dollars(bytes_billed: float) -> str:
    usd = estimated_usd(bytes_billed)
    return "<$0.01" if bytes_billed and usd < 0.005 else f"${usd:,.2f}"
