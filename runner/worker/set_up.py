"""What the start hooks and the steps before the build have left for the nodes to read."""

import re
from collections.abc import Collection
from functools import cached_property

from runner.project.node import key_of, label_of
from runner.project.trace import TRIGGERS
from runner.sql import Action, Effects, Name, Statement
from runner.worker.observe import Observer

_DROPS_THE_REST = re.compile(r"(?i)\bnot\s+matched\s+by\s+source\b")


class SetUp:
    """The statements are read only if a node asks, and by then they have all been sent."""

    def __init__(self, observer: Observer) -> None:
        self._observer = observer
        # Each with whether the list of triggers had a say in it.
        self._sent: list[tuple[str, bool]] = []

    def note(self, sql: str, used: Collection[str]) -> None:
        self._sent.append((sql, TRIGGERS in used))

    @cached_property
    def _readings(self) -> list[tuple[Effects, bool]]:
        return [(self._observer.read(sql), has_list) for sql, has_list in self._sent]

    def _key(self, name: Name, is_routine: bool = False) -> str:
        return key_of(self._observer.warehouse.resolve(name), is_routine)

    def has_written(self, keys: Collection[str]) -> bool:
        """Or may have. These are the keys of tables and routines."""
        return any(
            each.may_write_any
            or any(self._key(name) in keys for name in each.fills)
            or any(self._key(name, True) in keys for name in each.defines)
            for each, _ in self._readings
        )

    def has_rewritten(self, tables: Collection[Name]) -> str | None:
        """The label of one of them. It is empty if a statement may have rewritten any."""
        resolve = self._observer.warehouse.resolve
        rewritten = {resolve(name) for each, _ in self._readings for name in each.writes - each.inserts}
        is_unknown = bool(tables) and any(each.may_write_any for each, _ in self._readings)
        return min(map(label_of, rewritten.intersection(tables)), default="" if is_unknown else None)

    @cached_property
    def from_triggers(self) -> set[str]:
        """The keys of the tables that hold the list, or only its rows. One that is only loaded keeps its rows."""
        if not any(has_list for _, has_list in self._sent):
            return set()
        statements = [(each, has_list) for reading, has_list in self._readings for each in reading.statements or ()]
        filled = {name for reading, has_list in self._readings if has_list for name in reading.fills}
        cut = {
            name for each, has_list in statements if _leaves_only_the_list(each, has_list) for _, name in each.writes
        }
        return set(map(self._key, filled)) & set(map(self._key, cut))


def _leaves_only_the_list(statement: Statement, has_list: bool) -> bool:
    if statement.verb in ("insert", "merge") and statement.filters - {statement.target}:
        return bool(_DROPS_THE_REST.search(statement.text))
    is_load = statement.verb in ("copy", "load", "create", "alter") and statement.action is not Action.CLEARS
    return statement.action is Action.CLEARS or (has_list and not is_load)
