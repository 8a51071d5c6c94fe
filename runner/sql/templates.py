"""The verbs that write, and what words alone tell of a template. They find too much rather than too little."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from runner.sql import Action

IF = r"(if (not )?exists )?"
_TABLE = r"(\w+ )?(table|view) "
# Each verb that writes a table, the words between it and the name, and what it does. The first that fits counts.
_VERBS = (
    ("create", rf"(or replace )?temp(orary)? (table|view) {IF}", Action.MAKES_TEMPORARY),
    ("create", rf"or replace {_TABLE}", Action.CLEARS),
    ("create", rf"{_TABLE}if not exists ", Action.ADDS),
    ("create|alter", rf"{_TABLE}{IF}", Action.CHANGES),
    ("drop", rf"{_TABLE}{IF}", Action.CLEARS),
    ("delete|merge|truncate", r"(from |into |table )?", Action.CLEARS),
    ("insert|load data", r"overwrite (table )?", Action.CLEARS),
    ("insert", r"or \w+ (into )?", Action.CHANGES),
    ("insert", r"(into )?", Action.ADDS),
    ("update|load data", r"(into )?(table )?", Action.CHANGES),
    ("copy", r"(into )?(?=[^\s(]+\s*(\([^()]*\)\s*)?from\b|\{)", Action.CHANGES),
)
NAME = (
    r"(?!(set|select|from|into|table|function|if|when|where|values|row|unnest|lateral)(?![\w.-]))"
    r"""(?P<name>(\{\{[^{}]*\}\}|`[^`]+`|"[^"\n]+"|[\w$.:-]|(?<=\w)\*)++)"""
)


def _pattern(text: str) -> re.Pattern[str]:
    return re.compile(text.replace(" ", r"\s++"), re.IGNORECASE)


_ANY_VERB = "|".join(verbs for verbs, _, _ in _VERBS)
_PHRASES = [(_pattern(rf"({verbs}) {between}{NAME}"), action) for verbs, between, action in _VERBS]
_VERB = _pattern(rf"\b({_ANY_VERB}) ")
_UPSERT = _pattern(r"\bon (conflict|duplicate)\b")
# These run SQL that is not in the text. Jinja's own `{% call` does not.
_INDIRECT = _pattern(r"\b(execute immediate|import database) |(?<![%-])(?<![%-]\s)\bcall ")
_SILENT = _pattern(rf"\s*+($|({_ANY_VERB}|grant|revoke|comment|analyze)\b)")
_COMMENT_OR_STRING = re.compile(r"--[^\n]*|/\*.*?(?:\*/|\Z)|'[^']*'", re.DOTALL)

# Its last argument, so that `source('shop', 'orders')` is not taken for the model `orders`.
_CALL = re.compile(r"""\b(ref|source)\(\s*(?:\\*['"][\w.-]+\\*['"]\s*,\s*)?\\*['"](\w+)\\*['"][^()]*\)""")
_NAMED = re.compile(r"""(?:\b(?:from|join)\s+|\.)[`"]?(\w+)""")
_QUOTED = re.compile(r"""['"](\w+)\\*(?=['"])""")
_LOOKUP = re.compile(r"\b(run_query|statement|adapter\.execute|get_relation|relation\.create)\b")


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

    def __or__(self, other: "TableWords") -> "TableWords":
        return TableWords(**{name: value | getattr(other, name) for name, value in vars(self).items()})


def called(function: str, name: str) -> str:
    """The word for a node that is named through `ref` or `source`."""
    return f"{function}__{name}".lower()


def writes_in(text: str) -> Iterator[tuple[Action, re.Match[str]]]:
    """Each phrase that writes a table. The match has the table's `name`."""
    upserts = _UPSERT.search(text)
    for verb in _VERB.finditer(text):
        for phrase, action in _PHRASES:
            if found := phrase.match(text, verb.start()):
                yield Action.CHANGES if upserts and action is Action.ADDS else action, found
                break


def words_in(text: str) -> TableWords:
    text = _CALL.sub(lambda call: "." + called(call[1], call[2]), text).lower()
    lasting = [(action, found["name"]) for action, found in writes_in(text) if action is not Action.MAKES_TEMPORARY]
    targets = [(action, word) for action, name in lasting for word in re.findall(r"\w+", name)[-1:]]
    return TableWords(
        frozenset(_NAMED.findall(text)),
        frozenset(word for _, word in targets),
        frozenset(_QUOTED.findall(text)),
        bool(_LOOKUP.search(text)),
        frozenset(word for action, word in targets if action is not Action.ADDS),
    )


def code_of(sql: str) -> str:
    """Without its comments, and with its strings emptied."""
    return _COMMENT_OR_STRING.sub(lambda found: " '' " if found[0][0] == "'" else " ", sql)


def may_write(text: str) -> bool:
    """Whether a template, however it is rendered, has a word that could change a table."""
    return bool(_VERB.search(text) or _INDIRECT.search(text))


def may_have_answer(sql: str) -> bool:
    """Whether a template could go on to use rows that the SQL returns."""
    code = code_of(sql)
    return "returning" in code.lower() or not all(map(_SILENT.match, code.split(";")))


def may_be_script(sql: str) -> bool:
    """Whether it could be several statements, of which the first may hold though a later one fails."""
    return ";" in sql.strip().rstrip(";")
