"""All the code that a piece of a project could reach, found by the names that it mentions.

It is for what must be foreseen before a build, such as claims. What a build really used is in its trace.
"""

import functools
import re
from collections import defaultdict
from collections.abc import Iterable

from runner.project.names import TRIGGERS_VARIABLE
from runner.project.plan import reachable
from runner.sql.templates import TableWords, words_in

_WORD = re.compile(r"\w+")
# A var or a variable is named by a string, which Python's repr of a config may have escaped.
STRING = re.compile(r"""['"]([\w.-]+)\\*(?=['"])""")
# `var(name)` or `env_var('A_' ~ name)`, which could be any.
COMPUTED = re.compile(r"""\b(var|env_var)\(\s*+(?!\\*['"][\w.-]+\\*['"]\s*[,)])""")


class Mentions:
    def __init__(
        self,
        macros: Iterable[tuple[str, str]],
        variables: Iterable[tuple[str, str]],
        given: Iterable[tuple[str, str]] = (),
    ) -> None:
        """Each is a name and its text. Several packages may define one name."""
        self.macros: defaultdict[str, list[str]] = defaultdict(list)
        self.vars: defaultdict[str, list[str]] = defaultdict(list)
        for name, text in macros:
            # `bigquery__dateadd` is what a call of `dateadd` is dispatched to.
            for spelling in {name, name.partition("__")[2] or name}:
                self.macros[spelling].append(text)
        for name, text in variables:
            self.vars[name].append(text)
        self.own_vars = {name: list(texts) for name, texts in self.vars.items()}
        for name, text in given:
            self.vars[name].insert(0, text)
        self._named_by = functools.cache(lambda name: self._names_in(self._text_of(name)))
        self._beyond = functools.cache(lambda names: sorted(reachable(names, self._named_by)))
        self._code_beyond = functools.cache(lambda names: " ".join(map(self._text_of, self._beyond(names))))
        self._words_beyond = functools.cache(lambda names: words_in(self._code_beyond(names)))

    def reached_by(self, text: str) -> list[str]:
        """The names of macros, and those of vars after a `$`."""
        return self._beyond(self._names_in(text))

    def code_reached_by(self, text: str) -> str:
        """The text itself, and that of every macro and var that it reaches."""
        return f"{text} {self._code_beyond(self._names_in(text))}"

    def table_words(self, text: str) -> TableWords:
        return words_in(text) | self._words_beyond(self._names_in(text))

    def _text_of(self, name: str) -> str:
        return " ".join(self.vars[name[1:]] if name[0] == "$" else self.macros[name])

    def _names_in(self, text: str) -> frozenset[str]:
        variables = self.vars.keys() if "var" in COMPUTED.findall(text) else self.vars.keys() & STRING.findall(text)
        return frozenset({*(self.macros.keys() & _WORD.findall(text)), *(f"${name}" for name in variables)})


def may_read_triggers(code: str) -> bool:
    return TRIGGERS_VARIABLE in code or "env_var" in COMPUTED.findall(code)
