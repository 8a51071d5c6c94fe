"""Tells a marker, which may be deleted, from data, which never may."""

import re

_MOST_BYTES = 16 * 1024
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
