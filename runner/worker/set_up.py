"""What the hooks, the steps before the build and the Jinja have left for the nodes to read."""

import re
import threading
from collections.abc import Collection, Iterable
from functools import cached_property

from runner.project.node import key_of, label_of
from runner.project.trace import TRIGGERS
from runner.sql import Action, Effects, Name, Statement
from runner.worker.observe import Observer

_BY_ADDRESS = re.compile(
    r"(?is)(?:(?!\bwhere\b).)+\bwhere\s+[\w.`]+\s*(=|in\s*\()\s*'[^']*/[^']*'(\s*,\s*'[^']*')*[\s)]*"
)
_DROPS_THE_REST = re.compile(r"(?i)\bnot\s+matched\s+by\s+source\b")


class SetUp:
    """The statements are read only if a node asks, and by then they have all been sent."""

    def __init__(self, observer: Observer) -> None:
        self._observer = observer
        self._sent: list[str] = []

    def note(self, sql: str) -> None:
        self._sent.append(sql)

    @cached_property
    def _readings(self) -> list[Effects]:
        return list(map(self._observer.read, self._sent))

    def _key(self, name: Name, is_routine: bool = False) -> str:
        return key_of(self._observer.warehouse.resolve(name), is_routine)

    def has_written(self, keys: Collection[str]) -> bool:
        """Or may have. These are the keys of tables and routines."""
        return any(
            each.may_write_any
            or any(self._key(name) in keys for name in each.fills)
            or any(self._key(name, True) in keys for name in each.defines)
            for each in self._readings
        )

    def has_rewritten(self, tables: Collection[Name]) -> str | None:
        """The label of one of them. It is empty if a statement may have rewritten any."""
        resolve = self._observer.warehouse.resolve
        rewritten = {resolve(name) for each in self._readings for name in each.writes - each.inserts}
        is_unknown = bool(tables) and any(each.may_write_any for each in self._readings)
        return min(map(label_of, rewritten.intersection(tables)), default="" if is_unknown else None)


class FromTriggers:
    """The tables and routines that hold the list of triggers, or only its rows. One that is only loaded keeps its own.

    No statement is read until one has used the list.
    """

    def __init__(self, observer: Observer) -> None:
        self._observer = observer
        self._mutex = threading.Lock()
        # Each with its holder, and whether the list had a say in it.
        self._unread: list[tuple[str, str, bool]] = []
        self._is_used = False
        self._filled, self._cut, self._answered = set[str](), set[str](), set[str]()

    def note(self, holder: str, sql: str, used: Collection[str]) -> None:
        with self._mutex:
            self._unread.append((holder, sql, TRIGGERS in used))
            self._is_used |= TRIGGERS in used

    def reaches(self, keys: Iterable[str]) -> bool:
        with self._mutex:
            while self._is_used and self._unread:
                self._follow(*self._unread.pop(0))
            return not (self._filled & self._cut).isdisjoint(keys)

    def _follow(self, holder: str, sql: str, has_list: bool) -> None:
        reading, resolve, held = self._observer.read(sql), self._observer.warehouse.resolve, self._filled & self._cut
        read = self._observer.stamps.reach(self._observer.stamps.relations_in(reading)).relations if held else ()
        has_list |= holder in self._answered or any(each.key in held for each in read)
        if has_list and not reading.writes:
            self._answered.add(holder)
        routines = {key_of(resolve(name), True) for name in reading.defines if has_list}
        self._filled |= routines.union(key_of(resolve(name)) for name in reading.fills if has_list)
        cutting = (each for each in reading.statements or () if _leaves_only_the_list(each, has_list))
        self._cut |= routines.union(key_of(resolve(name)) for each in cutting for _, name in each.writes)


def _leaves_only_the_list(statement: Statement, has_list: bool) -> bool:
    if statement.verb in ("insert", "merge") and statement.filters - {statement.target}:
        return bool(_DROPS_THE_REST.search(statement.text))
    if statement.verb == "delete" and has_list and _BY_ADDRESS.fullmatch(statement.text):
        # It makes room for the files that are about to be loaded again.
        return False
    is_load = statement.verb in ("copy", "load", "create", "alter") and statement.action is not Action.CLEARS
    return statement.action is Action.CLEARS or (has_list and not is_load)
