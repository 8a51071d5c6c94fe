"""The stamps of one run: each asked for once, until the run itself writes that table."""

import contextvars
import functools
import threading
from collections.abc import Callable, Collection, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field

from runner.project.node import key_of
from runner.sql import Effects, Name
from runner.warehouse.base import Catalog, Description

_AT_ONCE = 16
# A table or a routine, which may share a name.
Thing = tuple[Name, bool]


@dataclass
class Reach:
    """All that some SQL depends on, through views and routines to any depth."""

    things: dict[Thing, Description] = field(default_factory=dict)
    zones: set[str] = field(default_factory=set)
    reads_clock: bool = False
    is_opaque: bool = False
    # The first view or routine that is impure, and why.
    impurity: tuple[Name, str] | None = None


class StampCache:
    def __init__(self, catalog: Catalog, owned: Collection[Name], read: Callable[[str], Effects]) -> None:
        self._catalog = catalog
        self._owned = owned
        self._read = functools.cache(read)
        self._known: dict[Thing, Future[Description]] = {}
        self._by_key: dict[str, Thing] = {}
        self._mutex = threading.Lock()
        self._pool = ThreadPoolExecutor(_AT_ONCE)
        self.today = functools.cache(catalog.today)

    def ask_for(self, things: Iterable[Thing]) -> list[Future[Description]]:
        with self._mutex:
            return [self._known.get(thing) or self._begin(thing) for thing in things]

    def _begin(self, thing: Thing) -> Future[Description]:
        self._by_key[key_of(*thing)] = thing
        context = contextvars.copy_context()
        self._known[thing] = self._pool.submit(lambda: context.run(self._describe, *thing))
        return self._known[thing]

    def _describe(self, name: Name, is_routine: bool) -> Description:
        return self._catalog.routine(name) if is_routine else self._catalog.table(name, name not in self._owned)

    def of(self, name: Name, is_routine: bool = False) -> Description:
        return self.ask_for([(name, is_routine)])[0].result()

    def counted(self, name: Name) -> Description:
        return self._catalog.table(name, count_rows=True)

    def forget(self, names: Iterable[Name]) -> None:
        with self._mutex:
            for name in names:
                self._known.pop((name, False), None)
                self._known.pop((name, True), None)

    def forget_keys(self, keys: Collection[str]) -> None:
        with self._mutex:
            for key in keys:
                self._known.pop(self._by_key.get(key, ((), False)), None)

    def forget_all(self) -> None:
        with self._mutex:
            self._known.clear()

    def things_of(self, reading: Effects, within: Name | None = None) -> list[Thing]:
        kinds = ((reading.tables, False), (reading.routines, True))
        return [
            (self._catalog.resolve(name, within), is_routine) for names, is_routine in kinds for name in sorted(names)
        ]

    def reach(self, things: Iterable[Thing]) -> Reach:
        reach, level = Reach(), list(dict.fromkeys(things))
        while level:
            found = dict(zip(level, (future.result() for future in self.ask_for(level)), strict=True))
            reach.things |= found
            below: list[Thing] = []
            for (name, _), description in found.items():
                if description.sql is not None:
                    reading = self._read(description.sql)
                    below += self.things_of(reading, name)
                    reach.zones |= reading.zones
                    reach.reads_clock |= reading.reads_clock
                    reach.is_opaque |= reading.is_opaque
                    reach.impurity = reach.impurity or ((name, reading.impurity) if reading.impurity else None)
            level = [thing for thing in dict.fromkeys(below) if thing not in reach.things]
        return reach
