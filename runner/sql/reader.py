"""Reads SQL: what it reads and writes, and whether the same inputs give the same rows."""

import logging
import re
from collections.abc import Collection
from contextvars import ContextVar

from sqlglot import Dialect, exp
from sqlglot.tokenizer_core import Token

from runner.sql import Effects
from runner.sql import words as sql_words
from runner.sql.audit import AuditColumns
from runner.sql.findings import Cause, Findings
from runner.sql.tree import TreeReader

# Longer SQL is opaque, and is not looked at: parsing it would take seconds.
MAX_CHARACTERS = 500_000
# `struct(struct(...))` is tried as a type first, at each level, and sqlglot's budget of nodes does not stop that.
_MAX_TYPE_CALL_DEPTH = 12

_RUN_TIME = re.compile(r"\d{4}-\d\d-\d\d[ T]\d\d:\d\d")
_is_reading = ContextVar("is_reading", default=False)
# sqlglot's warnings quote the SQL, which can hold a secret.
logging.getLogger("sqlglot").addFilter(lambda _: not _is_reading.get())


def read(sql: str, dialect: str, audit_columns: Collection[str] = (), run_values: Collection[str] = ()) -> Effects:
    """Never raises: what cannot be followed is impure and opaque."""
    if len(sql) > MAX_CHARACTERS:
        return Effects(sql, impurity=f"has more than {MAX_CHARACTERS:,} characters of SQL", is_opaque=True)
    before = _is_reading.set(True)
    try:
        return _read(sql, dialect, {name.lower() for name in audit_columns}, [value for value in run_values if value])
    except Exception:
        found = Findings()
        sql_words.give_up(sql, found)
        return found.reading(sql)
    finally:
        _is_reading.reset(before)


def _read(sql: str, dialect: str, audit_columns: set[str], run_values: list[str]) -> Effects:
    grammar = Dialect.get_or_raise(dialect)
    found = Findings()
    reader = TreeReader(sql, dialect, found)
    audit = None
    for text, tokens in sql_words.statements(sql, grammar.tokenize(sql)):
        tree = None
        if not sql_words.read_housekeeping(tokens, found):
            tree = _parse(grammar, tokens, sql)
            if tree is None or not reader.read(tree, tokens):
                sql_words.give_up(text, found)
        found.causes += _run_literals(tokens, tree, run_values)
        # Only the last statement gives the output.
        audit = AuditColumns(tree, tokens, dialect) if isinstance(tree, exp.Query) else None
    if audit is None:
        return found.reading(sql)

    forgiven = [cause for cause in found.causes if audit.holding(cause.node, audit_columns)]
    found.causes = [cause for cause in found.causes if cause not in forgiven]
    found.dates = [(zone, node) for zone, node in found.dates if not audit.holding(node, audit_columns)]
    holders = [audit.holding(cause.node) for cause in found.causes]
    candidates = frozenset(filter(None, holders)) if all(holders) else frozenset()
    return found.reading(_blank(sql, [cause.span for cause in forgiven if cause.span], run_values), candidates)


def _parse(grammar: Dialect, tokens: list[Token], sql: str) -> exp.Expr | None:
    # sqlglot backtracks, so some nestings take a time that doubles with each level.
    parser = grammar.parser(max_nodes=50_000 + 10 * len(tokens))
    if sql_words.depth_of_calls(tokens, parser.TYPE_TOKENS) > _MAX_TYPE_CALL_DEPTH:
        return None
    try:
        (tree,) = parser.parse(sql_words.without_safe_before_net(tokens), sql)
    except Exception:  # Its builders raise more than ParseError, and deep nesting overflows the stack.
        return None
    return tree


def _run_literals(tokens: list[Token], tree: exp.Expr | None, run_values: list[str]) -> list[Cause]:
    """It goes by tokens, since sqlglot folds some literals into other nodes."""
    strings = [token for token in tokens if sql_words.is_string(token)]
    holders = [token for token in strings if any(value in token.text for value in run_values)]
    if not holders:
        return []
    nodes = tree.find_all(exp.Literal, exp.RawString, exp.ByteString) if tree else ()
    literals = {node.meta.get("start"): node for node in nodes}
    return [
        Cause(
            "holds the id or the time of the run",
            is_clock=bool(_RUN_TIME.search(token.text)),
            node=literals.get(token.start),
            span=(token.start, token.end + 1),
        )
        for token in holders
    ]


def _blank(sql: str, spans: list[tuple[int, int]], run_values: list[str]) -> str:
    """The rest of each literal stays, so that an edit to it shows."""
    for start, end in sorted(spans, reverse=True):
        literal = sql[start:end]
        for value in sorted(run_values, key=len, reverse=True):
            if _RUN_TIME.fullmatch(value):
                literal = re.sub(re.escape(value) + r"(:\d\d(\.\d+)?)?", f"<run date{value[10]}time>", literal)
            else:
                literal = literal.replace(value, "<run id>")
        sql = sql[:start] + literal + sql[end:]
    return sql
