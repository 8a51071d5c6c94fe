"""What the hooks, the steps before the build and the Jinja have left for the nodes to read."""

import functools
import re
import threading
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from itertools import dropwhile

from runner.project.node import key_of, label_of
from runner.project.plan import kind_of
from runner.project.trace import STEPS, TRIGGERS, values_among
from runner.sql import Action, Effects, Name, Statement
from runner.worker.observe import Observer

_BY_ADDRESS = re.compile(
    r"(?is)(?:(?!\bwhere\b).)+\bwhere\s+[\w.`]+\s*(=|in\s*\()\s*'[^']*/[^']*'(\s*,\s*'[^']*')*[\s)]*"
)
_DROPS_THE_REST = re.compile(r"(?i)\bnot\s+matched\s+by\s+source\b")


@dataclass
class _Holder:
    """A start hook or a step."""

    is_step: bool
    sent: list[str] = field(default_factory=list)
    used: set[str] = field(default_factory=set)


class SetUp:
    """The statements are read only if something asks."""

    def __init__(self, observer: Observer) -> None:
        self._observer = observer
        self._holders: dict[str, _Holder] = {}
        self._read = functools.cache(observer.read)

    def note(self, holder: str, sql: str, used: Collection[str]) -> None:
        noted = self._holders.setdefault(holder, _Holder(kind_of(holder) == "step"))
        noted.sent.append(sql)
        noted.used.update(values_among(used))

    @property
    def _readings(self) -> list[Effects]:
        return [self._read(sql) for holder in self._holders.values() for sql in holder.sent]

    @property
    def used_by_steps(self) -> set[str] | None:
        """None if no step has sent a statement."""
        steps = [holder.used for holder in self._holders.values() if holder.is_step]
        return set().union(*steps) if steps else None

    @functools.cached_property
    def _traffic(self) -> list[tuple[_Holder, set[str], set[str] | None]]:
        """The keys of what each has read and written, or None for any. Ask only when all have run."""
        found = []
        for holder in dropwhile(lambda each: not (each.is_step or each.used), self._holders.values()):
            readings = list(map(self._read, holder.sent))
            read = {each.key for reading in readings for each in self._observer.stamps.relations_in(reading)}
            is_known = not any(each.may_write_any for each in readings)
            found.append((holder, read, set().union(*map(self._written_by, readings)) if is_known else None))
        return found

    def values_behind(self, keys: Collection[str] | None) -> frozenset[str]:
        """Those with which these tables and routines, or any, were written. `STEPS` stands for the steps' values."""
        wanted, values = set(keys or ()), set[str]()
        for holder, read, written in reversed(self._traffic):
            may_be_wanted = written is None or (written if keys is None else written & wanted)
            if may_be_wanted and (keys is None or wanted):
                wanted |= read
                values |= {STEPS} if holder.is_step else holder.used
        return frozenset(values)

    @functools.cached_property
    def parameters(self) -> set[str]:
        """The keys of the tables that start hooks have emptied or replaced, and filled from the job's values alone."""
        hooks = [holder for holder in self._holders.values() if holder.used and not holder.is_step]
        sent = (each for hook in hooks for sql in hook.sent for each in self._read(sql).statements or ())
        cleared = (each for each in sent if each.action is Action.CLEARS and (each.empties or each.verb == "create"))
        if not (found := {self._key(each.target) for each in cleared}):
            return found
        copying = (each for each in self._readings if each.tables or each.impurity)
        return found.difference(*map(self._written_by, copying))

    def _written_by(self, reading: Effects) -> set[str]:
        return {*map(self._key, reading.fills), *(self._key(name, True) for name in reading.defines)}

    def _key(self, name: Name, is_routine: bool = False) -> str:
        return key_of(self._observer.warehouse.resolve(name), is_routine)

    def has_written(self, keys: Collection[str]) -> bool:
        """Or may have. These are the keys of tables and routines."""
        return any(each.may_write_any or not self._written_by(each).isdisjoint(keys) for each in self._readings)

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
