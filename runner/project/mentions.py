"""All the code that a piece of a project could reach, found by the names that it mentions.

It is for what must be foreseen before a build, such as claims. What a build really used is in its trace.
"""

import functools
import re
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from runner.project.names import TRIGGERS_VARIABLE
from runner.project.plan import reachable
from runner.sql.templates import TableWords, words_in

_WORD = re.compile(r"\w+")
# A var or a variable is named by a string, which Python's repr of a config may have escaped.
STRING = re.compile(r"""['"]([\w.-]+)\\*(?=['"])""")
# `var(name)` or `env_var('A_' ~ name)`, which could be any.
COMPUTED = re.compile(r"""\b(var|env_var)\(\s*+(?!\\*['"][\w.-]+\\*['"]\s*[,)])""")
# A name, and the package that defines it.
_Definition = tuple[str, str]


class Macro(NamedTuple):
    name: str
    text: str
    # Empty for one that any code can call by its bare name, as the project's own are.
    package: str = ""


class Mentions:
    def __init__(
        self, macros: Iterable[Macro], variables: Iterable[tuple[str, str]], given: Iterable[tuple[str, str]] = ()
    ) -> None:
        """Each var is a name and its text. Several packages may define one name."""
        self.macros: defaultdict[str, list[str]] = defaultdict(list)
        self.vars: defaultdict[str, list[str]] = defaultdict(list)
        self._by_package: defaultdict[str, defaultdict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
        for name, text, package in macros:
            # `bigquery__dateadd` is what a call of `dateadd` is dispatched to.
            for spelling in {name, name.partition("__")[2] or name}:
                self.macros[spelling].append(text)
                self._by_package[spelling][package].append(text)
        for name, text in variables:
            self.vars[name].append(text)
        self.own_vars = {name: list(texts) for name, texts in self.vars.items()}
        for name, text in given:
            self.vars[name].insert(0, text)
        self._named_by = functools.cache(self._named_by_definition)
        self._beyond = functools.cache(lambda found: sorted(reachable(found, self._named_by)))
        self._code_beyond = functools.cache(lambda found: " ".join(map(self._text_of, self._beyond(found))))
        self._words_beyond = functools.cache(lambda found: words_in(self._code_beyond(found)))

    def reached_by(self, text: str) -> list[str]:
        """The names of macros, and those of vars after a `$`."""
        return sorted({name for name, _ in self._beyond(self._named_in(text))})

    def code_reached_by(self, text: str) -> str:
        """The text itself, and that of every macro and var that it reaches."""
        return f"{text} {self._code_beyond(self._named_in(text))}"

    def table_words(self, text: str) -> TableWords:
        return words_in(text) | self._words_beyond(self._named_in(text))

    def _text_of(self, definition: _Definition) -> str:
        name, package = definition
        return " ".join(self.vars[name[1:]] if name[0] == "$" else self._by_package[name][package])

    def _named_by_definition(self, definition: _Definition) -> list[_Definition]:
        """A package's macro can call another package's only by naming that package."""
        text, package = self._text_of(definition), definition[1]
        callable_ = {"", package, *_WORD.findall(text)}
        return [each for each in self._named_in(text) if not package or each[1] in callable_]

    def _named_in(self, text: str) -> frozenset[_Definition]:
        variables = self.vars.keys() if "var" in COMPUTED.findall(text) else self.vars.keys() & STRING.findall(text)
        names = self.macros.keys() & _WORD.findall(text)
        macros = ((name, package) for name in names for package in self._by_package[name])
        return frozenset({*macros, *((f"${name}", "") for name in variables)})


def may_read_triggers(code: str) -> bool:
    return TRIGGERS_VARIABLE in code or "env_var" in COMPUTED.findall(code)
