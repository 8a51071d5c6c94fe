"""DuckDB. It keeps no modification times, so a table's stamp hashes its rows."""

import contextlib
import dataclasses
import re
import time
from collections.abc import Callable, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

import duckdb

from runner.project.plan import reachable
from runner.project.pull_request import DATASET_PREFIX
from runner.sql import FILE, Name
from runner.warehouse.base import (
    MISSING,
    Connection,
    DatasetLabel,
    Description,
    Forbidden,
    Kind,
    Sieve,
    Warehouse,
    digest,
    fittings_of,
    unchecked,
    unknown,
)
from runner.warehouse.duckdb.names import completed, folded, literal, quoted

_VIEW_HEAD = re.compile(r'CREATE (?:"[^"]*"|[^"])*? AS ')
_COMPUTED_DEFAULT = re.compile(r":= (?!(?:'(?:[^']|'')*'|-?[\d.]+|NULL|CAST\('[tf]' AS BOOLEAN\))[,)])")
_TABLE_HEAD = re.compile(r'^(?:"[^"]*"|[^"(])*')
# Some versions of dbt-duckdb stage a snapshot in the default schema, which is production's.
_UNPLACED_STAGING = re.compile(r'create\s+table\s+(?="\w+__dbt_tmp\w*"\s)')
_CALLED = re.compile(r'\b(\w++)"?\s*+\(')
_LABEL = "_dbt_runner"
_FITTINGS = """
    select '', comment from system.main.duckdb_tables() where {is_named}
    union all select '', comment from (select *, view_name table_name from system.main.duckdb_views()) where {is_named}
    union all select column_name, comment from system.main.duckdb_columns() where {is_named}
    union all select expressions::varchar, is_unique::varchar from system.main.duckdb_indexes() where {is_named}
"""
# A view spells its types as they were typed until the file is opened again, and from then on as on the right.
_TYPES = (
    (r'"([A-Z][A-Z_ ]*)"', r"\1"),
    (r"VARCHAR\(\d+\)", "VARCHAR"),
    (r"DECIMAL\((\d+)\)", r"DECIMAL(\1,0)"),
    (r"DECIMAL\((\d+), ", r"DECIMAL(\1,"),
    (r"DECIMAL\b(?!\()", "DECIMAL(18,3)"),
)


class DuckDbWarehouse(Warehouse):
    dialect = "duckdb"
    hashes_rows = True

    def __init__(self, connection: Connection) -> None:
        self.sandbox = DuckDbSandbox(connection)
        self.adapter_version = version("dbt-duckdb")
        self.local_settings = [version("duckdb"), connection.option("settings"), time.tzname]
        path = str(connection.option("path"))
        # A colon past a drive's is that of `md:`, an address or `:memory:`.
        self.file = None if ":" in path[2:] else Path(path).expanduser().resolve()
        self._cursor = connection.duckdb_cursor
        self._faults: tuple[type[Exception], ...] = (duckdb.Error, *connection.faults)

    def hidden_functions(self) -> frozenset[str]:
        sql = "select lower(function_name) from duckdb_functions() group by all having count(distinct internal) = 2"
        with contextlib.suppress(*self._faults), self._cursor() as cursor:
            return frozenset(name for (name,) in cursor.execute(sql).fetchall())
        # No stamp can be taken either, so nothing is reused.
        return frozenset()

    def resolve(self, name: Name, within: Name | None = None) -> Name:
        name = folded(name)
        if len(name) > 2:
            return name
        try:
            with self._cursor() as cursor:
                return completed(cursor, name, folded(within) if within and len(within) == 3 else None)
        except self._faults:
            return name

    def table(self, name: Name, count_rows: bool) -> Description:
        return dataclasses.replace(self._describe("table", name, _relation), fittings=lambda: self._fittings(name))

    def _fittings(self, name: Name) -> frozenset[str]:
        with contextlib.suppress(*self._faults), self._cursor() as cursor:
            return fittings_of(cursor.execute(_FITTINGS.format(is_named=_is_named(name))).fetchall())
        return frozenset()

    def routine(self, name: Name) -> Description:
        return self._describe("routine", name, _macro)

    def _describe(self, kind: Kind, name: Name, look: Callable[[Any, Name], Description]) -> Description:
        if len(name) != 3:
            return unknown(kind, "is a name that may mean more than one thing")
        try:
            with self._cursor() as cursor:
                return look(cursor, folded(name))
        except self._faults as error:
            return unknown(kind, unchecked(error))

    def today(self, zone: str) -> str | None:
        sql = f"select timezone({literal(zone)}, now())::date::varchar" if zone else "select current_date::varchar"
        try:
            with self._cursor() as cursor:
                return str(cursor.execute(sql).fetchall()[0][0])
        except self._faults:
            return None


class DuckDbSandbox:
    """A schema has no labels, so it gets a table in their place."""

    has_sessions = True

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._database = connection.home[0]

    def _execute(self, sql: str) -> list[Any]:
        with self._connection.duckdb_cursor() as cursor:
            return list(cursor.execute(sql).fetchall())

    def labels(self) -> dict[str, DatasetLabel | None]:
        ours = f"database_name = {literal(self._database)} and starts_with(schema_name, '{DATASET_PREFIX}')"
        schemas = self._execute(f"select schema_name from duckdb_schemas() where {ours}")
        labelled = self._execute(f"select schema_name from duckdb_tables() where {ours} and table_name = '{_LABEL}'")
        rows = {name: self._execute(f"from {quoted(self._database, name, _LABEL)}") for (name,) in labelled}
        return {name: DatasetLabel(*rows[name][0]) if rows.get(name) else None for (name,) in schemas}

    def put(self, dataset: str, label: DatasetLabel, is_new: bool) -> None:
        values = f"{literal(label.deployment)} deployment, {literal(label.pull_request)} id, {label.expires} expires"
        self._execute(
            f"begin; create schema if not exists {quoted(self._database, dataset)}; "
            f"create or replace table {quoted(self._database, dataset, _LABEL)} as select {values}; commit"
        )

    def drop(self, dataset: str) -> None:
        self._execute(f"drop schema if exists {quoted(self._database, dataset)} cascade")

    def guard(self, sieve: Sieve, is_own_dataset: Callable[[Name], bool]) -> None:
        macros = self._execute("select function_name, macro_definition from duckdb_functions() where not internal")
        calls = {name.lower(): _CALLED.findall((body or "").lower()) for name, body in macros}

        def sendable(sql: str) -> str:
            if "nextval" in reachable(calls.keys() & _CALLED.findall(sql.lower()), lambda name: calls.get(name, ())):
                raise Forbidden(
                    "A macro's nextval would advance a sequence of production's, so this cannot be checked."
                )
            return sieve(_UNPLACED_STAGING.sub("create temporary table ", sql, count=1))

        self._connection.guard_duckdb(sendable)

    def fold(self, name: Name) -> Name:
        return tuple(part.lower() for part in name)

    def copying(self, source: Name, quoted_source: str, quoted_copy: str, is_native: bool) -> str:
        [(definition,)] = self._execute(f"select sql from duckdb_tables() where {_is_named(source)}")
        # With its constraints, unless they tie it to something of production's.
        if re.search(r"REFERENCES|nextval|GENERATED", definition):
            return f"create table {quoted_copy} as select * from {quoted_source}"
        columns = _TABLE_HEAD.sub("", definition).rstrip(";")
        return f"create table {quoted_copy} {columns}; insert into {quoted_copy} from {quoted_source}"

    def column_type(self, data_type: str, dtype: str) -> str:
        return dtype

    def quoted(self, column: str) -> str:
        return quoted(column)

    def row_as_text(self, columns: Sequence[str]) -> str:
        return f"to_json(struct_pack({', '.join(f'c{at} := {each}' for at, each in enumerate(columns))}))::varchar"


def _relation(cursor: Any, name: Name) -> Description:
    if name[0] in ("system", "temp") or name[1] in ("information_schema", "pg_catalog"):
        return unknown("table", "is one of DuckDB's own tables")
    databases = cursor.execute("select database_name, type from system.main.duckdb_databases()").fetchall()
    engine = next((engine for database, engine in databases if folded((database,)) == name[:1]), None)
    if engine is None:
        return unknown("table", "is in a database that is not attached")
    if engine != "duckdb":
        return unknown("table", f"is in an attached {engine} database")
    if any('"' in part for part in name):
        # The pragmas below drop an escaped quote, and would describe another table.
        return unknown("table", "has a quotation mark in its name")
    # Unlike a query, a pragma never takes a missing table's name for a file. Unlike duckdb_tables(), it scans nothing.
    try:
        columns = cursor.execute(f"select name, type from pragma_table_info({literal(quoted(*name))})").fetchall()
    except duckdb.CatalogException:
        return _view(cursor, name) or (unknown("table", "may be a file") if FILE.search(".".join(name)) else MISSING)
    try:
        cursor.execute(f"select 1 from pragma_storage_info({literal(quoted(*name))}) limit 0").fetchall()
    except duckdb.CatalogException:
        return _view(cursor, name) or unknown("table", "is neither a table nor a view")
    return _table(cursor, name, columns)


def _table(cursor: Any, name: Name, columns: list[tuple[str, str]]) -> Description:
    # DuckDB's own hash() takes NULL, [] and [NULL] for equal. Text keeps every digit, and JSON every nested NULL.
    values = [f"{quoted(column)}::varchar" for column, _ in columns]
    values += [f"to_json({quoted(column)})::varchar" for column, kind in columns if _is_nested(kind)]
    # Sums, since two equal rows would cancel out in an exclusive or.
    [(rows, *sums)] = cursor.execute(
        "select count(*), sum(('0x' || h[1:16])::ubigint), sum(('0x' || h[17:32])::ubigint) "
        f"from (select md5(to_json([{', '.join(values)}])::varchar) as h from {quoted(*name)})"
    ).fetchall()
    # Only its definition shows a column's collation, which decides what its readers take for equal.
    has_text = any("VARCHAR" in kind for _, kind in columns)
    query = f"select sql from system.main.duckdb_tables() where {_is_named(name)} and sql like '% COLLATE %'"
    shape, content = digest(columns, *(cursor.execute(query).fetchall() if has_text else ())), digest(rows, sums)
    return Description("table", digest(shape, content), shape, content, rows)


def _is_named(name: Name) -> str:
    parts = zip(("database_name", "schema_name", "table_name"), name, strict=False)
    return " and ".join(f"lower({column}) = lower({literal(part)})" for column, part in parts)


def _respelled(definition: str) -> str:
    pieces = re.split(r"('[^']*')", definition)
    for typed, stored in _TYPES:
        pieces[::2] = (re.sub(typed, stored, piece) for piece in pieces[::2])
    return "".join(pieces)


def _is_nested(kind: str) -> bool:
    return kind.endswith("]") or kind.startswith(("STRUCT", "MAP", "UNION", "VARIANT"))


def _view(cursor: Any, name: Name) -> Description | None:
    found = cursor.execute(
        "select database_name, schema_name, view_name, internal, sql from system.main.duckdb_views() "
        f"where lower(view_name) = lower({literal(name[2])})"
    ).fetchall()
    internal, definition = next((row[3:] for row in found if folded(row[:3]) == name), (None, None))
    if definition is None:
        return None
    if internal or not (head := _VIEW_HEAD.match(definition)):
        return unknown("table", "is one of DuckDB's own tables")
    stamp, query = digest(_respelled(definition)), definition[head.end() :].rstrip("; \n")
    try:
        # The catalog keeps the columns that the view had when it was made.
        columns = cursor.execute(f"describe select * from {quoted(*name)}").fetchall()
    except duckdb.Error as error:
        return Description("view", stamp, doubt=unchecked(error), sql=query)
    return Description("view", stamp, digest([column[:2] for column in columns]), sql=query)


def _macro(cursor: Any, name: Name) -> Description:
    found = cursor.execute(
        "select database_name, schema_name, function_name, internal, function_type, parameters, macro_definition "
        f"from system.main.duckdb_functions() where lower(function_name) = lower({literal(name[2])})"
    ).fetchall()
    overloads = [row[3:] for row in found if folded(row[:3]) == name]
    if not overloads or any(internal or body is None for internal, _, _, body in overloads):
        return unknown("routine", "is a function that is not known to give the same result each time")
    is_table = overloads[0][1] == "table_macro"
    queries = [body if kind == "table_macro" else f"select {body}" for _, kind, _, body in overloads]
    signatures = _signatures(cursor, name, is_table, max(len(parameters) for _, _, parameters, _ in overloads))
    has_plain_defaults = f"{name[2]}(" in signatures.lower() and not _COMPUTED_DEFAULT.search(signatures)
    return Description(
        "routine",
        digest(overloads, signatures),
        doubt=None if has_plain_defaults else "may have a default argument that is not a constant",
        sql=queries[0] if len(queries) == 1 else " union all ".join(f"({query})" for query in queries),
    )


def _signatures(cursor: Any, name: Name, is_table: bool, parameters: int) -> str:
    """DuckDB shows the defaults of a macro's parameters only when it refuses a call."""
    call = f"{quoted(*name)}({', '.join(['null'] * (parameters + 1))})"
    try:
        cursor.execute(f"describe select {'* from ' if is_table else ''}{call}").fetchall()
    except duckdb.BinderException as refusal:
        return str(refusal).partition("\nLINE ")[0]
    return ""
