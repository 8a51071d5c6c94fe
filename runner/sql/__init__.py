"""The one reader of SQL: what some SQL reads, writes and depends on besides its tables."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from enum import Enum, auto

# A name as the SQL spells it, without quotes: one to three parts, or four for a region's INFORMATION_SCHEMA.
Name = tuple[str, ...]
# A name that DuckDB takes for a file's.
FILE = re.compile(r"(?i)/|\.(csv|tsv|parquet|jsonl?|ndjson|xlsx|avro|gz|zst|db|duckdb)$")
_QUERY = re.compile(r"(?i)\b(select|from|values|clone|copy)\b")
_COMMENT_OR_STRING = re.compile(r"--[^\n]*|/\*.*?(?:\*/|\Z)|'[^']*'", re.DOTALL)
_CONDITION = re.compile(r"(?i)\bwhere\b(?![\s(]*(true|1\s*=\s*1)[\s)]*$)")
_POLICY = re.compile(r"(?i)\brow\s+access\s+polic")


def code_of(sql: str) -> str:
    """Without its comments, and with its strings emptied."""
    return _COMMENT_OR_STRING.sub(lambda found: " '' " if found[0][0] == "'" else " ", sql)


class Action(Enum):
    """What a statement does to its target."""

    NOTHING = auto()  # It has none, and changes nothing that outlasts the session.
    ADDS = auto()  # It only adds rows, or makes the table if it is missing.
    CLEARS = auto()  # It may take rows out.
    CHANGES = auto()  # Any other change to rows or columns.
    MAKES_TEMPORARY = auto()
    MAKES_SCHEMA = auto()
    DEFINES = auto()  # The target is a routine or the like, or a table that gets an index or a comment.
    UNKNOWN = auto()


@dataclass
class Statement:
    text: str
    verb: str
    action: Action
    target: Name = ()
    renamed_to: Name = ()
    # It is part of a script's control flow, or stands inside it.
    is_controlled: bool = False
    # It reads nothing, and changes no rows and no columns.
    is_housekeeping: bool = False
    advances_sequence: bool = False
    # What it is seen to write, even if `action` is not known.
    writes: set[tuple[Action, Name]] = field(default_factory=set)
    # The tables that are seen to have a say in which rows it gives or changes.
    filters: set[Name] = field(default_factory=set)

    @property
    def may_write_any(self) -> bool:
        return self.action is Action.UNKNOWN and not (self.is_housekeeping or _POLICY.search(self.text))

    @property
    def deletes(self) -> bool:
        return self.verb in ("delete", "truncate")

    @property
    def empties(self) -> bool:
        return self.deletes and not _CONDITION.search(code_of(self.text))

    @property
    def loads(self) -> bool:
        return self.verb in ("insert", "merge", "copy", "load")

    def reads_last_partition(self, table: str) -> bool:
        """Through the variable that dbt-bigquery declares, or from BigQuery's list of the table's partitions."""
        code = re.sub(r"--.*", "", self.text).replace("`", "")
        is_listed = "INFORMATION_SCHEMA.PARTITIONS" in code.upper() and re.search(f"['\"]{re.escape(table)}['\"]", code)
        return "_dbt_max_partition" in code or bool(is_listed)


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
    # The lasting routines, models and the like that it creates, alters or drops.
    defines: frozenset[Name] = frozenset()
    # The tables, common ones too, from which it may take a row only while no other outranks it.
    ranked: frozenset[Name] = frozenset()
    # The zone of each `current_date`, with "" for the default one.
    zones: frozenset[str] = frozenset()
    # Why the same inputs can give another result, to follow a node's name: "calls current_timestamp". Only for people.
    impurity: str | None = None
    # It reads a clock other than the `current_date`s in `zones`.
    reads_clock: bool = False
    # It holds the id or the time of the run, outside its audit columns.
    holds_run_value: bool = False
    # It may read or write things that are not listed here, such as a file, or it could not be parsed.
    is_opaque: bool = False
    # The output columns that hold all of its impurity, if declaring them as audit columns would make it pure.
    audit_candidates: frozenset[str] = frozenset()
    # None if the text cannot be divided, as when a quote is not closed.
    statements: tuple[Statement, ...] | None = field(default=(), compare=False)

    @property
    def fills(self) -> frozenset[Name]:
        """The tables that it writes, less those that it only makes, with no rows, if they are missing."""
        written = [(name, each) for each in self.statements or () for _, name in each.writes]
        with_rows = {name for name, each in written if each.verb != "create" or _QUERY.search(each.text)}
        return self.writes - (self.inserts - with_rows)

    @property
    def may_write_any(self) -> bool:
        return self.statements is None or any(each.may_write_any for each in self.statements)


def effects(sql: str, dialect: str, audit_columns: Collection[str] = (), run_values: Collection[str] = ()) -> Effects:
    """Never raises: what cannot be followed may do anything."""
    # Imported on first use, so that a plan does without sqlglot.
    from runner.sql.reader import Reader

    return Reader(sql, dialect, run_values).read(audit_columns)


def default_schema(profiles: str, settings: Mapping[str, object], dialect: str) -> str:
    """Where a short name is looked for. DuckDB goes by its own settings, whatever the profile's schema is."""
    path = str(settings.get("search_path") or settings.get("schema") or "main")
    return path.split(",")[0].strip(" \"'").rpartition(".")[2] if dialect == "duckdb" else profiles


def whole_name(name: Name, home: Name, dialect: str) -> Name:
    """Equal for two spellings of one table. `home` is the database and the schema that a short name leaves out."""
    database, *rest = (part or "" for part in (*home[: max(3 - len(name), 0)], *name))
    return (database.lower(), *(rest if dialect == "bigquery" else map(str.lower, rest)))
