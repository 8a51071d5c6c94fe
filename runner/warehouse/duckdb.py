"""Stamps on DuckDB, which keeps no modification times: a table's rows are hashed."""

import re
import string
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import duckdb

from runner.sql import Name
from runner.warehouse.base import MISSING, Description, digest, unchecked, unknown

_VIEW_HEAD = re.compile(r'CREATE (?:"[^"]*"|[^"])*? AS ')
_FILE = re.compile(r"/|\.(csv|tsv|parquet|jsonl?|ndjson|xlsx|avro|gz|zst|db|duckdb)$")
_COMPUTED_DEFAULT = re.compile(r":= (?!(?:'(?:[^']|'')*'|-?[\d.]+|NULL|CAST\('[tf]' AS BOOLEAN\))[,)])")
_AMBIGUOUS = "is a name that may mean more than one thing"


class DuckDbCatalog:
    dialect = "duckdb"

    def __init__(self, cursor: Callable[[], AbstractContextManager[Any]], faults: tuple[type[Exception], ...]) -> None:
        """`cursor` opens one that nothing else uses, or raises one of `faults`."""
        self._cursor = cursor
        self._faults: tuple[type[Exception], ...] = (duckdb.Error, *faults)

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
        if len(name) != 3:
            return unknown("table", _AMBIGUOUS)
        try:
            with self._cursor() as cursor:
                return _relation(cursor, folded(name))
        except self._faults as error:
            return unknown("table", unchecked(error))

    def routine(self, name: Name) -> Description:
        if len(name) != 3:
            return unknown("routine", _AMBIGUOUS)
        try:
            with self._cursor() as cursor:
                return _macro(cursor, folded(name))
        except self._faults as error:
            return unknown("routine", unchecked(error))

    def today(self, zone: str) -> str | None:
        sql = f"select timezone({literal(zone)}, now())::date::varchar" if zone else "select current_date::varchar"
        try:
            with self._cursor() as cursor:
                return str(cursor.execute(sql).fetchall()[0][0])
        except self._faults:
            return None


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
        return _view(cursor, name) or (unknown("table", "may be a file") if _FILE.search(".".join(name)) else MISSING)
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
    shape, content = digest(columns), digest(rows, sums)
    return Description("table", digest(shape, content), shape, content, rows)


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
    stamp, query = digest(definition), definition[head.end() :].rstrip("; \n")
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


# DuckDB tells É from é.
_LOWER = str.maketrans(string.ascii_uppercase, string.ascii_lowercase)
_SYSTEM_PATH = [("system", "main"), ("system", "pg_catalog")]
_OBJECTS = """
    select 'table', database_name, schema_name, table_name from system.main.duckdb_tables()
    where lower(table_name) in ({names})
    union all select 'view', database_name, schema_name, view_name from system.main.duckdb_views()
    where lower(view_name) in ({names})
    union all select 'routine', database_name, schema_name, function_name from system.main.duckdb_functions()
    where lower(function_name) in ({names})
"""


def folded(name: Name) -> Name:
    return tuple(part.translate(_LOWER) for part in name)


def quoted(*parts: str) -> str:
    return ".".join('"' + part.replace('"', '""') + '"' for part in parts)


def literal(text: str) -> str:
    """In place of a bound parameter, for which DuckDB's client imports pandas."""
    return "'" + text.replace("'", "''") + "'"


def completed(cursor: Any, name: Name, within: Name | None) -> Name:
    """The three parts of a folded name of one or two. It stays short if it may mean several objects."""
    session = _search_path(cursor)
    path = [within[:2], (within[0], "main"), *session] if within else session
    if len(name) == 2:
        listed = cursor.execute("select database_name from system.main.duckdb_databases()").fetchall()
        if name[0] in folded(tuple(database for (database,) in listed)):
            places = [*(place for place in path if place[0] == name[0]), (name[0], "main")]
        else:
            places = [(database, name[0]) for database, _ in path]
    else:
        places = [*path, *_SYSTEM_PATH]
    candidates = list(dict.fromkeys((*place, name[-1]) for place in places))
    if len(candidates) == 1:
        return candidates[0]

    names = ", ".join(f"lower({literal(each[-1])})" for each in (name, within or name))
    rows = cursor.execute(_OBJECTS.format(names=names)).fetchall()
    objects = {(kind, folded(tuple(parts))) for kind, *parts in rows}
    relations = {full for kind, full in objects if kind != "routine" and full[-1] == name[-1]}
    routines = {full for kind, full in objects if kind == "routine" and full[-1] == name[-1]}
    if ("routine", within) in objects:
        # A macro's names are looked up from wherever it is called.
        meant = relations | routines
    else:
        meant = {min(held, key=candidates.index) for of in (relations, routines) if (held := of & set(candidates))}
    if not meant:
        return candidates[0]
    return meant.pop() if len(meant) == 1 else name


def _search_path(cursor: Any) -> list[Name]:
    """Each database and schema in which the session looks, in order."""
    [(database, schema, setting)] = cursor.execute(
        "select current_database(), current_schema(), current_setting('search_path')"
    ).fetchall()
    entries = [(database, *_split(entry, "."))[-2:] for entry in _split(setting, ",")]
    unquoted = [tuple(map(_unquoted, entry)) for entry in entries]
    return [folded(place) for place in [(database, schema), *unquoted, (database, "main")]]


def _split(text: str, separator: str) -> list[str]:
    return re.findall(rf'(?:"[^"]*"|[^"{separator}])+', text)


def _unquoted(part: str) -> str:
    return part[1:-1].replace('""', '"') if part.startswith('"') else part
