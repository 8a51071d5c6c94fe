"""The words in a template that may name a table. They are too many rather than too few."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

# Its last argument, so that `source('shop', 'orders')` is not taken for the model `orders`.
_CALL = re.compile(r"""\b(ref|source)\(\s*(?:\\*['"][\w.-]+\\*['"]\s*,\s*)?\\*['"](\w+)\\*['"][^()]*\)""")
_NAMED = re.compile(r"""(?:\b(?:from|join)\s+|\.)[`"]?(\w+)""")
_QUOTED = re.compile(r"""['"](\w+)\\*(?=['"])""")
_LOOKUP = re.compile(r"\b(run_query|statement|adapter\.execute|get_relation|relation\.create)\b")
_TARGET = re.compile(
    r"\b((?:insert|update|delete|merge|truncate|drop|alter|create)\s+"
    r"(?:(?:into|from|or|replace|table|view|if|not|exists)\s+)*+)((?:\{\{[^{}]*\}\}|[\w.`-])+)"
)

_ADDS = re.compile(r"insert\s+(into\s+)?$|create\s+table\s+if\s+not\s+exists")

_VERBS = r"insert|update|delete|merge|truncate|drop|create|alter|copy|load\s+data"
_WRITING = re.compile(rf"(?i)\b({_VERBS}|execute\s+immediate|import\s+database)\s|(?<![%-] )(?<![%-])\bcall\s")
_SILENT = re.compile(rf"(?i)\s*($|({_VERBS}|grant|revoke|comment|analyze)\b)")
_COMMENT_OR_STRING = re.compile(r"--[^\n]*|/\*.*?(?:\*/|\Z)|'[^']*'", re.DOTALL)


@dataclass(frozen=True)
class TableWords:
    # Where SQL has a table, or in a `ref` or a `source`.
    named: frozenset[str] = frozenset()
    # Those that a statement writes.
    written: frozenset[str] = frozenset()
    quoted: frozenset[str] = frozenset()
    # Its Jinja can ask the warehouse about a table of any name.
    looks_up: bool = False
    # The written ones to which something does more than add rows.
    rewritten: frozenset[str] = frozenset()

    @property
    def read(self) -> frozenset[str]:
        return self.named | self.quoted if self.looks_up else self.named


def called(function: str, name: str) -> str:
    """The word for a node that is named through `ref` or `source`."""
    return f"{function}__{name}".lower()


def words_in(text: str) -> TableWords:
    text = _CALL.sub(lambda call: "." + called(call[1], call[2]), text).lower()
    targets = [(verb, word) for verb, target in _TARGET.findall(text) for word in re.findall(r"\w+", target)[-1:]]
    return TableWords(
        frozenset(_NAMED.findall(text)),
        frozenset(word for _, word in targets),
        frozenset(_QUOTED.findall(text)),
        bool(_LOOKUP.search(text)),
        frozenset(word for verb, word in targets if not _ADDS.match(verb)),
    )


def together(parts: Iterable[TableWords]) -> TableWords:
    found = list(parts)
    return TableWords(
        frozenset().union(*(each.named for each in found)),
        frozenset().union(*(each.written for each in found)),
        frozenset().union(*(each.quoted for each in found)),
        any(each.looks_up for each in found),
        frozenset().union(*(each.rewritten for each in found)),
    )


def may_write(text: str) -> bool:
    """Whether a template, however it is rendered, has a word that could change a table."""
    return bool(_WRITING.search(text))


def may_have_answer(sql: str) -> bool:
    """Whether a template could go on to use rows that the SQL returns."""
    code = _COMMENT_OR_STRING.sub(" ", sql)
    return "returning" in code.lower() or not all(map(_SILENT.match, code.split(";")))


def may_be_script(sql: str) -> bool:
    """Whether it could be several statements, of which the first may hold though a later one fails."""
    return ";" in sql.strip().rstrip(";")
