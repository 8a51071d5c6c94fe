"""Takes out of some SQL every statement that is not known to keep to a pull request's datasets."""

import re
from collections.abc import Callable
from dataclasses import dataclass

from runner.sql import Action, Name, Statement, effects
from runner.warehouse.base import Forbidden

_NEEDS_TABLE = ("insert", "update", "delete", "merge", "truncate", "alter")
_TEMPORARY_PLACES = ((), ("_session",), ("temp",), ("temp", "main"))


@dataclass(frozen=True)
class Territory:
    """What a session may write. The two sets hold names in lower case, and `sift` keeps them up to date."""

    is_own_dataset: Callable[[Name], bool]
    # A hook may name a table beside `this` that only production has.
    tables: set[Name]
    temporary: set[str]


@dataclass(frozen=True)
class Sifted:
    sql: str
    # What each statement that was taken out would have done, in a few words with no value in them.
    skipped: list[str]


def sift(sql: str, dialect: str, territory: Territory) -> Sifted:
    statements = effects(sql, dialect).statements
    if statements is None:
        raise Forbidden("Syntax error: a quote or a comment is not closed.")
    if any(each.advances_sequence for each in statements):
        raise Forbidden("nextval would advance a sequence of production's, so this cannot be checked.")
    kept, skipped = [], []
    for statement in statements:
        if objection := _objection(statement, territory):
            skipped.append(objection)
        else:
            kept.append(statement)
    if not skipped:
        return Sifted(sql, [])
    if not any(each.is_controlled for each in statements):
        return Sifted("\n;".join(each.text for each in kept) or "select 1", skipped)
    # The statements of a script depend on one another, so none can be taken out alone.
    if any(each.action not in (Action.NOTHING, Action.MAKES_TEMPORARY, Action.MAKES_SCHEMA) for each in kept):
        raise Forbidden("This script writes the pull request's tables and may write others, so it cannot be sent.")
    return Sifted("select 1", ["a script"])


def _objection(statement: Statement, territory: Territory) -> str | None:
    verb, action, name = statement.verb, statement.action, tuple(map(plain, statement.target))
    if action is Action.NOTHING or (action is Action.MAKES_SCHEMA and territory.is_own_dataset(name)):
        return None
    if action in (Action.UNKNOWN, Action.MAKES_SCHEMA) or not name:
        return verb if verb.isalpha() else "a statement"
    *place, table = (part.lower() for part in name)
    if action is Action.MAKES_TEMPORARY:
        territory.temporary.add(table)
        return None
    # A plain `create` makes a lasting table, even beside a temporary one of that name.
    is_lasting = verb == "create" and not place and action is not Action.DEFINES
    if table in territory.temporary and tuple(place) in _TEMPORARY_PLACES and not is_lasting:
        if verb == "drop":
            territory.temporary.discard(table)
        return None
    if verb == "create":
        territory.tables.add((*place[-1:], table))
    if statement.renamed_to:
        territory.tables.add((*place[-1:], plain(statement.renamed_to[-1]).lower()))
    is_there = verb not in _NEEDS_TABLE or (*place[-1:], table) in territory.tables or "__dbt_" in table
    return None if is_there and territory.is_own_dataset(name[:-1]) else f"{verb} {'.'.join(name[-2:])}"


def plain(name: str) -> str:
    """One part of a name as `sift` sees it."""
    return re.sub(r"[^\w.-]", "_", name)
