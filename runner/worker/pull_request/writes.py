"""Takes out of some SQL every statement that is not known to keep to a pull request's datasets.

It goes by each statement's first words, so that it also understands what sqlglot cannot parse.
"""

import functools
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from sqlglot import Dialect
from sqlglot.errors import TokenError
from sqlglot.tokenizer_core import Token, TokenType

from runner.worker.reuse.reading import Name
from runner.worker.reuse.sql_words import is_string, statements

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
# The statements inside these cannot be taken out one by one.
_SCRIPTING = re.compile(r"(?i)(begin|if|loop|while|repeat|for|case)\b|\w+ ?:|create (or replace )?procedure")


class CannotSeparate(Exception):
    pass


@dataclass(frozen=True)
class Sifted:
    sql: str
    # What each statement that was taken out would have done, in a few words with no value in them.
    skipped: list[str]


def sift(sql: str, dialect: str, is_own: Callable[[Name], bool], temporary: set[str]) -> Sifted:
    """`is_own` is asked about a dataset. `temporary` holds the session's temporary tables, and is kept up to date."""
    try:
        parts = [(text, _outline(tokens, dialect)) for text, tokens in statements(sql, _tokenizer(dialect)(sql))]
    except TokenError:
        raise CannotSeparate("Syntax error: a quote or a comment is not closed.") from None
    verdicts = [_objection(outline, is_own, temporary) for _, outline in parts]
    if not (skipped := list(filter(None, verdicts))):
        return Sifted(sql, [])
    kept = [part for part, objection in zip(parts, verdicts, strict=True) if not objection]
    if any(objection and _SCRIPTING.match(outline) for (_, outline), objection in zip(parts, verdicts, strict=True)):
        if any(_target(outline) for _, outline in kept):
            raise CannotSeparate(
                "This script writes the pull request's tables, and what else it writes cannot be told."
            )
        return Sifted("select 1", ["a script"])
    return Sifted("\n;".join(text for text, _ in kept) or "select 1", skipped)


def _objection(outline: str, is_own: Callable[[Name], bool], temporary: set[str]) -> str | None:
    if after_with := _AFTER_WITH.match(outline):
        outline = outline[after_with.end() :]
    verb = outline.partition(" ")[0].lower()
    if _HARMLESS.match(outline):
        return None
    if made := _TEMPORARY.match(outline):
        temporary.add(_parts(made["name"])[-1].lower())
        return None
    if (dataset := _NEW_DATASET.match(outline)) and is_own(_parts(dataset["name"])):
        return None
    if (name := _target(outline)) is None:
        return verb if verb.isalpha() else "a statement"
    if name[-1].lower() in temporary and ".".join(name[:-1]).lower() in ("", "_session", "temp", "temp.main"):
        if verb == "drop":
            temporary.discard(name[-1].lower())
        return None
    return None if is_own(name[:-1]) else f"{verb} {'.'.join(name[-2:])}"


def _target(outline: str) -> Name | None:
    return next((_parts(found["name"]) for pattern in _WRITES if (found := pattern.match(outline))), None)


def _parts(name: str) -> Name:
    return tuple(name.replace('"', "").split("."))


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
                # Only on BigQuery does a dot within quotes divide a name.
                text = '"' + re.sub(r"[^\w.-]" if dialect == "bigquery" else r"[^\w-]", "_", text) + '"'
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
