"""Takes out of some SQL every statement that is not known to keep to a pull request's datasets.

It goes by each statement's first words, so that it also understands what sqlglot cannot parse.
"""

import functools
import itertools
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from sqlglot import Dialect
from sqlglot.errors import TokenError
from sqlglot.tokenizer_core import Token, TokenType

from runner.sql import Name
from runner.sql.words import is_string, statements

_NAME = r'(?P<name>[\w"$-]+(?:\.[\w"$-]+)*)(?= |$)'
_KIND = r"((materialized|external|snapshot|aggregate) )?(table function|table|view|function|macro|sequence|type|model)"
_IF = r"(if (not )?exists )?"
_CREATE = r"create (or replace )?"
_HARMLESS = re.compile(
    r"(?i)(\(\)|(select|from|values|pivot|unpivot|describe|show|summarize|assert|declare|set|reset|install)\b"
    r"|(analyze|vacuum|(force )?checkpoint)\b|load \S+$|(begin|start|commit|end|rollback)( transaction| work)?$"
    rf"|{_CREATE}temp(orary)? (aggregate |table )?(function|macro) )"
)
# What follows the last of a statement's common tables.
_AFTER_WITH = re.compile(r"(?i)with .*? as ((not )?materialized )?\(\) (?!,)")
_TEMPORARY = re.compile(rf"(?i){_CREATE}temp(orary)? (table|view) {_IF}{_NAME}")
_WRITES = [
    re.compile(f"(?i){pattern}")
    for pattern in (
        rf"{_CREATE}((unique|search|vector) )?index {_IF}(\S+ )?on {_NAME}",
        rf"drop (search|vector) index {_IF}\S+ on {_NAME}",
        rf"({_CREATE}|alter ){_KIND} {_IF}{_NAME}",
        rf"drop ({_KIND}|index) {_IF}{_NAME}( cascade| restrict)?$",
        rf"(insert( or \w+)?( into)?|update|delete( from)?|merge( into)?|truncate( table)?) {_NAME}",
        rf"(load data (into|overwrite)|comment on (table|view)) {_NAME}",
        rf"copy {_NAME}( \(\))? from",
        r'comment on column (?P<name>\S+)\.[\w"]+ is',
    )
]
_NEW_DATASET = re.compile(rf"(?i)create schema if not exists {_NAME}$")
_NEEDS_TABLE = ("insert", "update", "delete", "merge", "truncate", "alter")
# What can stand before a statement in a BigQuery script, and what can stand in place of one.
_CONTROL = re.compile(
    r"(?i)((begin(?! transaction)|else|loop|repeat|exception when error then) "
    r"|((else)?if|while|for) (?:(?!\bcase\b).)+? (then|do) )*"
)
_CONTROL_ALONE = re.compile(r"(?i)end( if| loop| while| for)?$|(raise|return|leave|break|continue|iterate|until)\b")
_UNKNOWN_CONTROL = re.compile(r"(?i)(if|case)\b|\w+ ?:|create (or replace )?procedure")


class CannotSeparate(Exception):
    pass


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
    try:
        tokens = _tokenizer(dialect)(sql)
    except TokenError:
        raise CannotSeparate("Syntax error: a quote or a comment is not closed.") from None
    if any((a.text.lower(), b.text) == ("nextval", "(") for a, b in itertools.pairwise(tokens)):
        raise CannotSeparate("nextval would advance a sequence of production's, so this cannot be checked.")
    kept, skipped, is_script, writes = [], [], False, False
    for text, its_tokens in statements(sql, tokens):
        outline = _outline(its_tokens, dialect)
        inner = _CONTROL.sub("", outline, count=1)
        is_script |= inner != outline or bool(_UNKNOWN_CONTROL.match(inner))
        if objection := _objection(inner, territory):
            skipped.append(objection)
        else:
            kept.append(text)
            writes |= _target(inner) is not None
    if not skipped:
        return Sifted(sql, [])
    # The statements of a script depend on one another, so none can be taken out alone.
    if is_script and writes:
        raise CannotSeparate("This script writes the pull request's tables and may write others, so it cannot be sent.")
    return Sifted("select 1", ["a script"]) if is_script else Sifted("\n;".join(kept) or "select 1", skipped)


def _objection(outline: str, territory: Territory) -> str | None:
    if after_with := _AFTER_WITH.match(outline):
        outline = outline[after_with.end() :]
    verb, temporary = outline.partition(" ")[0].lower(), territory.temporary
    if _HARMLESS.match(outline) or _CONTROL_ALONE.match(outline):
        return None
    if made := _TEMPORARY.match(outline):
        temporary.add(_parts(made["name"])[-1].lower())
        return None
    if (dataset := _NEW_DATASET.match(outline)) and territory.is_own_dataset(_parts(dataset["name"])):
        return None
    if (name := _target(outline)) is None:
        return verb if verb.isalpha() else "a statement"
    table = tuple(part.lower() for part in name[-2:])
    if table[-1] in temporary and ".".join(name[:-1]).lower() in ("", "_session", "temp", "temp.main"):
        if verb == "drop":
            temporary.discard(table[-1])
        return None
    if verb == "create":
        territory.tables.add(table)
    if renamed := re.search(rf"(?i) rename to {_NAME}$", outline):
        territory.tables.add((*table[:-1], _parts(renamed["name"])[-1].lower()))
    is_there = verb not in _NEEDS_TABLE or table in territory.tables or "__dbt_" in table[-1]
    return None if is_there and territory.is_own_dataset(name[:-1]) else f"{verb} {'.'.join(name[-2:])}"


def _target(outline: str) -> Name | None:
    return next((_parts(found["name"]) for pattern in _WRITES if (found := pattern.match(outline))), None)


def _parts(name: str) -> Name:
    return tuple(name.replace('"', "").split("."))


def plain(name: str, dialect: str) -> str:
    """A quoted name as `sift` sees it. Only on BigQuery does a dot within quotes divide a name."""
    return re.sub(r"[^\w.-]" if dialect == "bigquery" else r"[^\w-]", "_", name)


def _outline(tokens: list[Token], dialect: str) -> str:
    """The statement with no comments, `''` for a string, `()` for what is in parentheses, and plain quoted names."""
    words, depth, end = [], 0, -2
    for token in tokens:
        depth += {TokenType.L_PAREN: 1, TokenType.R_PAREN: -1}.get(token.token_type, 0)
        if depth == 0:
            text = token.text
            if token.token_type is TokenType.R_PAREN:
                text = " () "
            elif token.token_type is TokenType.IDENTIFIER:
                text = f'"{plain(text, dialect)}"'
            elif is_string(token):
                text = " '' "
            words.append(text if token.start == end + 1 else f" {text}")
        end = token.end
    return re.sub(r" ?\. ?", ".", " ".join("".join(words).replace(",", " , ").split()))


@functools.cache
def _tokenizer(dialect: str) -> Callable[[str], list[Token]]:
    # sqlglot would otherwise make one string of all that follows a word such as BEGIN.
    kind: Any = type("Words", (Dialect.get_or_raise(dialect).tokenizer_class,), {"COMMANDS": set()})
    return lambda sql: list(kind(dialect).tokenize(sql))
