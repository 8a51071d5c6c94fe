"""The names that a build used, as keys, and what each stands for now."""

import functools
from collections import defaultdict
from collections.abc import Iterable, Mapping
from enum import StrEnum

from runner.project.names import PER_RUN_VARIABLES, TRIGGERS_VARIABLE
from runner.records import digest


class Use(StrEnum):
    """The first letter of a key."""

    MACRO = "m"
    VAR = "v"
    VARIABLE = "e"
    # One of dbt's own names, such as `target`.
    CONTEXT = "c"

    @functools.cache
    def key(self, name: str) -> str:
        """A name can hold a secret. Two that share a key only make each other's users build."""
        return self + digest(_family(name) if self is Use.MACRO else name)[:7]

    def among(self, keys: Iterable[str]) -> list[str]:
        return sorted(key for key in keys if key[0] == self)


def _family(macro: str) -> str:
    """The name that it shares with every macro that could be called in its place."""
    if macro.startswith("materialization_"):
        return macro.rpartition("_")[0]
    return macro.rpartition("__")[2]


# Jinja gets the clock from `modules.datetime`.
_CLOCKS = ("run_started_at", "modules")
_PER_RUN = (*_CLOCKS, "invocation_id", "thread_id")
_FLAGS = ("flags", "invocation_args_dict")
# These stand for a part of the project.
OF_THE_PROJECT = ("target", "graph", "model")
WATCHED = frozenset({*_PER_RUN, *_FLAGS, *OF_THE_PROJECT})
FLAGS = frozenset(map(Use.CONTEXT.key, _FLAGS))
CLOCKS = frozenset(map(Use.CONTEXT.key, _CLOCKS))
TRIGGERS = Use.VARIABLE.key(TRIGGERS_VARIABLE)
PER_RUN = frozenset([*map(Use.CONTEXT.key, _PER_RUN), *map(Use.VARIABLE.key, PER_RUN_VARIABLES)])
# It stands for the arguments and values of the steps before the build.
STEPS = Use.CONTEXT.key("steps")


def values_among(keys: Iterable[str]) -> set[str]:
    """The vars and variables in which jobs can differ."""
    return {key for key in keys if key[0] in (Use.VAR, Use.VARIABLE)} - PER_RUN - {TRIGGERS}


class Definitions:
    """By key, every definition of a name. One that has none is unset, or is dbt's own."""

    def __init__(self, definitions: Iterable[tuple[str, object]]) -> None:
        found = defaultdict[str, list[object]](list)
        for key, definition in definitions:
            found[key].append(definition)
        self._found: Mapping[str, list[object]] = found
        self._digest = functools.cache(lambda key: digest(found[key]))

    def of(self, keys: Iterable[str]) -> dict[str, str]:
        return {key: self._digest(key) for key in keys if key in self._found}
