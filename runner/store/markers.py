"""Tells a marker, which may be deleted, from data, which never may. Also what a marker for the next job holds."""

import re
from collections.abc import Sequence

_MOST_BYTES = 16 * 1024
_HEADING = b"dbt-runner has completed these requests:\n"
_MOST_TOKENS = 200
_DATA = re.compile(
    r"\.(csv|tsv|psv|tab|parquet|pq|avro|orc|arrow|feather|jsonl|ndjson|geojson|shp|db|sqlite3?|duckdb|xls[xmb]?|ods"
    r"|gz|tgz|bz2|xz|zst|lz4|snappy|zip|7z|tar)(\.\d+)?$"
)
# These hold a note as often as they hold data, so the rest of the name decides.
_DATA_OR_NOTE = re.compile(r"\.(json|xml|dat)$|^part-\d")
_WORDS = "ready|done|success|trigger|trg|ok|go|flag|marker|complete|completed|finished|sentinel|touch|eof"
_MARKER_NAME = re.compile(rf".*\.({_WORDS})|({_WORDS})|_+({_WORDS})([-_.].*)?|(ready|done|trigger)\.(json|xml|txt)")


def sign_of_data(path: str, size: int, is_named_exactly: bool) -> str | None:
    name = path.rpartition("/")[2].lower()
    if size > _MOST_BYTES:
        return f"it has {size:,} bytes, and a marker at most 16 KiB"
    if _DATA.search(name):
        return "its extension is a data file's"
    if not size or _MARKER_NAME.fullmatch(name) or (is_named_exactly and not _DATA_OR_NOTE.search(name)):
        return None
    return "it is not empty, and its name is not a marker's"


def marker_for(tokens: Sequence[str]) -> bytes:
    """It lists what it announces, so that the next job can tell news from the same news written again."""
    return _HEADING + "".join(f"{token}\n" for token in tokens[-_MOST_TOKENS:]).encode()


def may_list_tokens(size: int) -> bool:
    return len(_HEADING) < size <= _MOST_BYTES and not (size - len(_HEADING)) % len("0123456789abcdef\n")


def tokens_in(marker: bytes) -> list[str]:
    """None are in a marker that the runner did not write."""
    found = re.fullmatch(re.escape(_HEADING) + rb"((?:\w{16}\n)+)", marker)
    return found[1].decode().split() if found else []
