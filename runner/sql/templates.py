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
