"""Divides SQL into statements, and tells from the first words of each what it does, even if sqlglot cannot parse it."""

import functools
import re
from collections.abc import Iterator
from itertools import pairwise
from typing import Any

from sqlglot import Dialect, exp
from sqlglot.tokenizer_core import Token, TokenType

from runner.sql import Action, Name, Statement, scope
from runner.sql.templates import IF, NAME, writes_in

# `struct(struct(...))` is tried as a type first, at each level, and sqlglot's budget of nodes does not stop that.
_MAX_TYPE_CALL_DEPTH = 12

# These match a statement's outline: see _outline.
_CREATE = r"create (or replace )?"
_UPKEEP = r"(analyze|vacuum)( .*)?|(force )?checkpoint( \S+)?|(begin|start|commit|end|rollback)( transaction| work)?"
# What can stand before a statement: a BigQuery script's control flow, and then common tables.
_PREFIX = re.compile(
    r"(?i)(?P<control>((begin(?! transaction)|else|loop|repeat|exception when error then) "
    r"|((else)?if|while|for) (?:(?!\bcase\b).)+? (then|do) )*)(with .*? as ((not )?materialized )?\(\) (?!,))?"
)
_OTHER_CONTROL = re.compile(r"(?i)(if|case)\b|\w+ ?:|create (or replace )?procedure")
# The statements that write no table.
_FORMS = [
    (re.compile(pattern, re.IGNORECASE), action)
    for pattern, action in (
        (r"\(\)|(select(?!.* into )|from|values|pivot|unpivot|describe|show|summarize|assert)\b", Action.NOTHING),
        (rf"(declare|set|reset|install)\b|(load \S+|{_UPKEEP})$", Action.NOTHING),
        (r"end( if| loop| while| for)?$|(raise|return|leave|break|continue|iterate|until)\b", Action.NOTHING),
        (rf"{_CREATE}temp(orary)? (aggregate |table )?(function|macro) ", Action.NOTHING),
        (rf"create schema if not exists {NAME}$", Action.MAKES_SCHEMA),
        (
            rf"({_CREATE}|alter |drop )(aggregate |table )?(function|macro|sequence|type|model) {IF}{NAME}",
            Action.DEFINES,
        ),
        (rf"({_CREATE}|drop )((unique|search|vector) )?index {IF}((\S+ )?on )?{NAME}(?! on )", Action.DEFINES),
        (rf"comment on (table|view|(?P<column>column)) {NAME}", Action.DEFINES),
    )
]
_RENAME = re.compile(rf"(?i) rename to {NAME}")
_KEY = r"(primary key \(\)|unique \(\)|foreign key \(\) references \S+( \(\))?)( not enforced)?"
_LABEL = (
    rf"((alter column {IF}\S+ )?set options \(\)|add (constraint {IF}\S+ )?{_KEY}"
    rf"|drop primary key( if exists)?|drop constraint {IF}\S+)"
)
_HOUSEKEEPING = re.compile(
    rf"(?i){_UPKEEP}|(grant|revoke|comment on)( .*)?|({_CREATE}|drop )((unique|search|vector) )?index .*"
    rf"|create schema {IF}\S+( options \(\))?|alter (table|(materialized )?view|schema) {IF}\S+ {_LABEL}( , {_LABEL})*"
    r"|(set( global| session)?|pragma) (memory_limit|max_memory|threads|worker_threads|temp_directory"
    r"""|max_temp_directory_size|enable_progress_bar|preserve_insertion_order) (=|to) [\w'"]+"""
)
_NESTED_WRITE = re.compile(r"\b(as|materialized) \( (insert|update|delete|merge) ")


def is_string(token: Token) -> bool:
    return token.token_type.name.endswith("STRING")


@functools.cache
def _grammar(dialect: str) -> tuple[Any, Any]:
    """Its tokenizer and its parser. Plain SQL stands in for a dialect that sqlglot does not know."""
    base = Dialect.get(dialect) or Dialect
    # sqlglot would make one string of all that follows a word such as BEGIN.
    tokenizer = type("Tokenizer", (base.tokenizer_class,), {"COMMANDS": set()})
    if base.parser_class.SUPPORTS_IMPLICIT_UNNEST:
        # It would take a quoted table for an array. Its compiled build allows no subclass of a parser.
        base.parser_class.SUPPORTS_IMPLICIT_UNNEST = False
    return functools.partial(tokenizer, dialect=base), functools.partial(base.parser_class, dialect=base)


def divide(sql: str, dialect: str) -> Iterator[tuple[Statement, list[Token]]]:
    """Raises if a quote or a comment is not closed."""
    start, tokens = 0, list[Token]()
    for token in _grammar(dialect)[0]().tokenize(sql):
        if token.token_type is not TokenType.SEMICOLON:
            tokens.append(token)
            continue
        if tokens:
            yield _statement(sql[start : token.start], tokens, dialect), tokens
        start, tokens = token.end + 1, []
    if tokens:
        yield _statement(sql[start:], tokens, dialect), tokens


def parse(tokens: list[Token], sql: str, dialect: str) -> exp.Expr | None:
    # sqlglot backtracks, so some nestings take a time that doubles with each level.
    parser = _grammar(dialect)[1](max_nodes=50_000 + 10 * len(tokens))
    depths, dropped = [0], set()
    for at, (token, after) in enumerate(pairwise(tokens)):
        if after.token_type is TokenType.L_PAREN:
            depths.append(depths[-1] + (token.token_type in parser.TYPE_TOKENS))
            if depths[-1] > _MAX_TYPE_CALL_DEPTH:
                return None
            # sqlglot cannot parse `safe.net.host(x)`, and the prefix changes nothing that matters here.
            if [each.text.lower() for each in tokens[max(at - 4, 0) : at]] == ["safe", ".", "net", "."]:
                dropped |= {at - 4, at - 3}
        elif after.token_type is TokenType.R_PAREN and len(depths) > 1:
            depths.pop()
    try:
        (tree,) = parser.parse([token for at, token in enumerate(tokens) if at not in dropped], sql)
        return scope.index(tree)
    except Exception:  # Its builders raise more than ParseError, and deep nesting overflows the stack.
        return None


def _statement(text: str, tokens: list[Token], dialect: str) -> Statement:
    def name(spelled: str) -> Name:
        parts = (re.sub(r'"(\d+)"', lambda quoted: tokens[int(quoted[1])].text, part) for part in spelled.split("."))
        return scope.name_of(parts, dialect)

    outline = _outline(tokens)
    prefix = _PREFIX.match(outline)
    assert prefix
    rest = outline[prefix.end() :]
    words = " ".join("''" if is_string(token) else token.text.lower() for token in tokens)
    statement = Statement(
        text,
        verb=rest.partition(" ")[0].lower(),
        action=Action.UNKNOWN,
        is_controlled=bool(prefix["control"] or _OTHER_CONTROL.match(rest)),
        is_housekeeping=bool(_HOUSEKEEPING.fullmatch(outline)),
        advances_sequence="nextval (" in words,
    )
    forms = [(action, found) for form, action in _FORMS if (found := form.match(rest))]
    forms += [(action, found) for action, found in writes_in(rest) if found.start() == 0]
    if forms and not _NESTED_WRITE.search(words):
        action, found = forms[0]
        if action is Action.NOTHING:
            statement.action = action
        # A name is known only where it ends cleanly, and no second one follows.
        elif re.match(r"$| (?!,)", rest[found.end() :]):
            statement.action = action
            statement.target = name(found["name"])[: -1 if found.groupdict().get("column") else None]
            if renamed := _RENAME.search(rest):
                statement.renamed_to = (*statement.target[:-1], name(renamed["name"])[-1])
    return statement


def _outline(tokens: list[Token]) -> str:
    """Its words, with `''` for a string, `()` for what is in parentheses, and `"7"` for token 7 if that is quoted."""
    words, depth, end = [], 0, -2
    for at, token in enumerate(tokens):
        depth += (token.token_type is TokenType.L_PAREN) - (token.token_type is TokenType.R_PAREN)
        if depth == 0:
            text = {")": " () ", ",": " , ", "=": " = "}.get(token.text, token.text)
            if token.token_type is TokenType.IDENTIFIER:
                text = f'"{at}"' if tokens[at - 1].token_type is TokenType.DOT else f' "{at}"'
            elif is_string(token):
                text = " '' "
            words.append(text if token.start == end + 1 else f" {text}")
        # Jinja's whitespace control can leave a word right after a closing quote.
        end = -2 if token.token_type is TokenType.IDENTIFIER else token.end
    return re.sub(r" ?\. ?", ".", " ".join("".join(words).split()))
