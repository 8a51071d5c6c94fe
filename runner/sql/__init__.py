"""The one reader of SQL: what some SQL reads, writes and depends on besides its tables."""

from collections.abc import Collection
from dataclasses import dataclass

# A name as the SQL spells it, without quotes: one to three parts, or four for a region's INFORMATION_SCHEMA.
Name = tuple[str, ...]


@dataclass(frozen=True)
class Effects:
    # The SQL as it counts for a statement's digest: without the clock and run values of its audit columns.
    text: str
    tables: frozenset[Name] = frozenset()
    # Functions and table functions that are not known to be built in and pure. The warehouse is asked about them.
    routines: frozenset[Name] = frozenset()
    # The tables whose rows or columns it changes. Grants, comments, labels and indexes change neither.
    writes: frozenset[Name] = frozenset()
    # Those of them to which it only adds rows, or which it only makes if they are missing.
    inserts: frozenset[Name] = frozenset()
    # The lasting routines that it creates.
    defines: frozenset[Name] = frozenset()
    # The zone of each `current_date`, with "" for the default one.
    zones: frozenset[str] = frozenset()
    # Why the same inputs can give another result, to follow a node's name: "calls current_timestamp".
    impurity: str | None = None
    # It reads a clock other than the `current_date`s in `zones`.
    reads_clock: bool = False
    # It may read or write things that are not listed here, such as a file, or it could not be parsed.
    is_opaque: bool = False
    # The output columns that hold all of its impurity, if declaring them as audit columns would make it pure.
    audit_candidates: frozenset[str] = frozenset()


def effects(sql: str, dialect: str, audit_columns: Collection[str] = (), run_values: Collection[str] = ()) -> Effects:
    """Never raises: what cannot be followed may do anything."""
    # Imported on first use, so that a plan does without sqlglot.
    from runner.sql import reader

    return reader.read(sql, dialect, audit_columns, run_values)
