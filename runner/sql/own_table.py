"""Whether some SQL reads or clears a given table. It goes by tokens, so it also works on fragments and scripts."""

import itertools
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from sqlglot import Dialect
from sqlglot.errors import TokenError

_READS = re.compile(r"(?<!delete )(from|join|using)$")
_CLEARS = re.compile(r"(delete( from)?|truncate( table)?|merge( into)?|drop table( if exists)?|replace table)$")


class Table(NamedTuple):
    schema: str
    name: str


def reads(statements: Iterable[str], table: Table, dialect: str) -> bool:
    return any(_READS.search(words) for sql in statements for words in _words_before(sql, table, dialect))


def clears(statements: Iterable[str], table: Table, dialect: str) -> bool:
    return any(_CLEARS.search(words) for sql in statements for words in _words_before(sql, table, dialect))


def reads_only_watermark(statements: Iterable[str], table: Table, dialect: str) -> bool:
    """Each place that names the table takes its greatest or its least value."""

    def takes_extreme(words: list[str], at: int) -> bool:
        since_select = list(itertools.takewhile(lambda word: word != "select", reversed(words[:at])))
        return since_select[:1] == ["from"] and not {"max", "min"}.isdisjoint(since_select)

    found = [takes_extreme(words, at) for sql in statements for words, at in _places(sql, table, dialect)]
    return bool(found) and all(found)


def _only_reports(words: list[str], at: int) -> bool:
    """A bare count of the table, or a subquery among the output columns, keeps no row out."""
    if words[:at] == ["select", "count", "(", "*", ")", "from"] and len(words) == at + 1:
        return True
    depth, clause = 0, None
    for word in words[:at]:
        depth += (word == "(") - (word == ")")
        clause = word if depth == 0 and word in ("select", "from", "where", "with", "set", "declare") else clause
    return depth > 0 and clause == "select" and words[0] in ("select", "with") and "from" in words[at:]


def _words_before(sql: str, table: Table, dialect: str) -> Iterator[str]:
    """For each place that names the table, the few words that lead up to it."""
    for words, at in _places(sql, table, dialect):
        if not _only_reports(words, at):
            before = words[max(at - 4, 0) : at]
            yield "from" if before[-1:] == [","] and "." in words[at] and "grant" not in words else " ".join(before)


def _places(sql: str, table: Table, dialect: str) -> Iterator[tuple[list[str], int]]:
    """The SQL's words, with each position at which they name the table."""
    try:
        tokens = (Dialect.get(dialect) or Dialect)().tokenize(sql)
    except TokenError:
        return
    # A dotted name becomes one word, however it is quoted.
    text = " ".join("''" if "STRING" in token.token_type.name else token.text.lower() for token in tokens)
    words = re.sub(r" ([.-]) ", r"\1", text).split()
    schema, name = table.schema.lower(), table.name.lower()
    # A bare name may be a common table expression, which hides the table.
    is_hidden = any(words[at : at + 3] == [name, "as", "("] for at in range(len(words)))
    for at, word in enumerate(words):
        if word.split(".")[-2:] == [schema, name] or (word == name and not is_hidden):
            yield words, at
