"""Which object a name means in DuckDB."""

import re
import string
from typing import Any

from runner.sql import Name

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
