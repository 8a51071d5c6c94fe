"""The stamps of one run: each asked for once, until the run itself writes that table."""

import contextvars
import functools
import threading
from collections.abc import Callable, Collection, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field

from runner.project.node import Relation, covers, key_of
from runner.sql import Effects, Name
from runner.warehouse.base import Description, Warehouse

_AT_ONCE = 16


@dataclass
class Reach:
    """All that some SQL depends on, through views and routines to any depth."""

    relations: dict[Relation, Description] = field(default_factory=dict)
    zones: set[str] = field(default_factory=set)
    reads_clock: bool = False
    is_opaque: bool = False
    ranks: bool = False
    # The first view or routine that is impure, and why.
    impurity: tuple[Name, str] | None = None


class StampCache:
    def __init__(
        self, warehouse: Warehouse, owned: Collection[Name], read: Callable[[str], Effects], counts_rows: bool = True
    ) -> None:
        self._counts_rows = counts_rows
        self._warehouse = warehouse
        self._owned = owned
        self._read = functools.cache(read)
        self._known: dict[Relation, Future[Description]] = {}
        self._by_key = {key_of(name): Relation(name) for name in owned}
        self.wildcards: frozenset[Name] = frozenset()
        self._mutex = threading.Lock()
        self._pool = ThreadPoolExecutor(_AT_ONCE)
        self.today = functools.cache(warehouse.today)

    def ask_for(self, relations: Iterable[Relation]) -> list[Future[Description]]:
        with self._mutex:
            return [self._known.get(relation) or self._begin(relation) for relation in relations]

    def _begin(self, relation: Relation) -> Future[Description]:
        self._by_key[relation.key] = relation
        self.wildcards |= {relation.name} if "".join(relation.name).endswith("*") else set()
        context = contextvars.copy_context()
        self._known[relation] = self._pool.submit(lambda: context.run(self._describe, *relation))
        return self._known[relation]

    def _describe(self, name: Name, is_routine: bool) -> Description:
        counts_rows = self._counts_rows and name not in self._owned
        return self._warehouse.routine(name) if is_routine else self._warehouse.table(name, counts_rows)

    def of(self, relation: Relation) -> Description:
        return self.ask_for([relation])[0].result()

    def forget(self, names: Iterable[Name]) -> None:
        relations = [Relation(name, is_routine) for name in names for is_routine in (False, True)]
        self._by_key.update(written := {relation.key: relation for relation in relations})
        self.forget_keys(written)

    def forget_keys(self, keys: Iterable[str]) -> None:
        with self._mutex:
            for key in keys:
                written = self._by_key.get(key)
                self._known.pop(written or Relation(()), None)
                for wildcard in self.wildcards:
                    if written is None or covers(wildcard, written.name):
                        self._known.pop(Relation(wildcard), None)

    def forget_all(self) -> None:
        with self._mutex:
            self._known.clear()

    def relations_in(self, reading: Effects, within: Name | None = None) -> list[Relation]:
        kinds = ((reading.tables, False), (reading.routines, True))
        return [
            Relation(self._warehouse.resolve(name, within), is_routine)
            for names, is_routine in kinds
            for name in sorted(names)
        ]

    def reach(self, relations: Iterable[Relation]) -> Reach:
        reach, level = Reach(), list(dict.fromkeys(relations))
        while level:
            found = dict(zip(level, (future.result() for future in self.ask_for(level)), strict=True))
            reach.relations |= found
            below: list[Relation] = []
            for (name, _), description in found.items():
                if description.sql is not None:
                    reading = self._read(description.sql)
                    below += self.relations_in(reading, name)
                    reach.zones |= reading.zones
                    reach.reads_clock |= reading.reads_clock
                    reach.is_opaque |= reading.is_opaque
                    reach.ranks |= bool(reading.ranked)
                    reach.impurity = reach.impurity or ((name, reading.impurity) if reading.impurity else None)
            level = [relation for relation in dict.fromkeys(below) if relation not in reach.relations]
        return reach
