"""All the code that a piece of a project could reach, found by the names that it mentions.

dbt records only the macros that a parse happened to call, and a parse skips `{% if execute %}`. Following every
name finds too much rather than too little.
"""

import functools
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from runner.project.names import TRIGGERS_VARIABLE
from runner.project.plan import reachable
from runner.records import digest
from runner.sql.templates import TableWords, may_write, words_in

_WORD = re.compile(r"\w+")
# A var or a variable is named by a string, which Python's repr of a config may have escaped.
_STRING = re.compile(r"""['"]([\w.-]+)\\*(?=['"])""")
# `var(name)` or `env_var('A_' ~ name)`, which could be any.
_COMPUTED = re.compile(r"""\b(var|env_var)\(\s*+(?!\\*['"][\w.-]+\\*['"]\s*[,)])""")
MARKED, WRITING = "marked", "writing"
_SIGNALS = frozenset({"target", "graph", "run_started_at", "now", "utcnow", "today"})


@dataclass(frozen=True)
class Mentioned:
    # Digests of the macros and of the vars that it reaches.
    macros: str
    vars: str
    # Of those vars as the project's files define them, whatever the run was given.
    own_vars: str
    strings: frozenset[str]
    # Those of a few names of dbt's that it uses, and `var` or `env_var` if it calls them with a computed name.
    signals: frozenset[str]


class Mentions:
    def __init__(
        self,
        macros: Iterable[tuple[str, str]],
        variables: Iterable[tuple[str, str]],
        mark: str | None,
        given: Iterable[tuple[str, str]] = (),
    ) -> None:
        """Each is a name and its text. Several packages may define one name. A text with `mark` signals MARKED."""
        self._mark = mark
        self._macros: defaultdict[str, list[str]] = defaultdict(list)
        self._vars: defaultdict[str, list[str]] = defaultdict(list)
        for name, text in macros:
            # `bigquery__dateadd` is what a call of `dateadd` is dispatched to.
            for spelling in {name, name.partition("__")[2] or name}:
                self._macros[spelling].append(text)
        for name, text in variables:
            self._vars[name].append(text)
        self._own_vars = {name: list(texts) for name, texts in self._vars.items()}
        for name, text in given:
            self._vars[name].insert(0, text)
        self._scan_definition = functools.cache(lambda name: self._scan(self._text_of(name)))
        self._follow = functools.cache(self._follow_names)
        self._code_beyond = functools.cache(lambda names: " ".join(map(self._text_of, sorted(self._reached(names)))))
        self._words_beyond = functools.cache(lambda names: words_in(self._code_beyond(names)))

    def of(self, text: str) -> Mentioned:
        names, strings, signals = self._scan(text)
        beyond = self._follow(names)
        return Mentioned(
            beyond.macros, beyond.vars, beyond.own_vars, beyond.strings | strings, beyond.signals | signals
        )

    def code_reached_by(self, text: str) -> str:
        """The text itself, and that of every macro and var that it reaches."""
        return f"{text} {self._code_beyond(self._scan(text)[0])}"

    def table_words(self, text: str) -> TableWords:
        return words_in(text) | self._words_beyond(self._scan(text)[0])

    def _reached(self, names: frozenset[str]) -> set[str]:
        return reachable(names, lambda name: self._scan_definition(name)[0])

    def _text_of(self, name: str) -> str:
        return " ".join(self._vars[name[1:]] if name[0] == "$" else self._macros[name])

    def _scan(self, text: str) -> tuple[frozenset[str], frozenset[str], frozenset[str]]:
        words, strings, computed = set(_WORD.findall(text)), set(_STRING.findall(text)), set(_COMPUTED.findall(text))
        variables = self._vars.keys() if "var" in computed else self._vars.keys() & strings
        names = frozenset({*(self._macros.keys() & words), *(f"${name}" for name in variables)})
        marked = {MARKED} if self._mark and self._mark in text else set()
        marked |= {WRITING} if may_write(text) else set()
        return names, frozenset(strings), frozenset(computed | marked | (_SIGNALS & words))

    def _follow_names(self, names: frozenset[str]) -> Mentioned:
        found = self._reached(names)
        scans = [self._scan_definition(name) for name in found]
        return Mentioned(
            _digest_of(self._macros, [name for name in found if name[0] != "$"]),
            _digest_of(self._vars, [name[1:] for name in found if name[0] == "$"]),
            _digest_of(self._own_vars, [name[1:] for name in found if name[0] == "$" and name[1:] in self._own_vars]),
            frozenset().union(*(scan[1] for scan in scans)),
            frozenset().union(*(scan[2] for scan in scans)),
        )


def _digest_of(definitions: Mapping[str, list[str]], names: Iterable[str]) -> str:
    return digest({name: definitions[name] for name in names})


def may_read_triggers(mentioned: Mentioned) -> bool:
    return TRIGGERS_VARIABLE in mentioned.strings or not {"env_var", MARKED}.isdisjoint(mentioned.signals)
