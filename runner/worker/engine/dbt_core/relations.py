"""dbt's list of relations: kept true while other runs build, and searched by key."""

import threading
from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from typing import Any

from dbt.adapters.base import BaseAdapter

from runner.sql import Name
from runner.worker.engine.dbt_core.patches import require, wrap


class RelationCache:
    def __init__(self, adapter: Callable[[], Any]) -> None:
        self._adapter = adapter
        self._outdated: set[Name] = set()
        self._mending = threading.Lock()

    def note_written(self, names: Collection[Name]) -> None:
        self._outdated.update(names)

    def mend(self) -> None:
        """Before each lookup. It returns only when no other thread is in the middle of it either."""
        with self._mending:
            names = self._outdated.copy()
            for database, schema in {name[:2] for name in names}:
                within = {name for name in names if name[:2] == (database, schema)}
                # dbt has one connection for each thread, and this thread's may be in use.
                with ThreadPoolExecutor(1) as thread:
                    thread.submit(copy_context().run, self._list_again, database, schema, within).result()

    def _list_again(self, database: str, schema: str, names: set[Name]) -> None:
        adapter = self._adapter()
        self._outdated -= names
        try:
            with adapter.connection_named("relations"):
                listed = adapter.list_relations_without_caching(
                    adapter.Relation.create(database=database, schema=schema)
                )
        except BaseException:
            self._outdated |= names
            raise
        # A dataset that dbt has not listed is asked about table by table, and one entry would pass for the whole list.
        if (database, schema) in adapter.cache:
            found = {relation.identifier: relation for relation in listed}
            for *_, identifier in names:
                adapter.cache.drop(adapter.Relation.create(database=database, schema=schema, identifier=identifier))
                if identifier in found:
                    adapter.cache.add(found[identifier])


def look_up_relations_by_key() -> None:
    """For BigQuery, where names that match are equal in lower case, as the keys of dbt's cache are."""
    # On the base class, so that what wraps the adapter's own method still sees each lookup.
    wrap(BaseAdapter, "get_relation", _get_relation)


def _get_relation(scan: Callable[..., Any], adapter: Any, database: str, schema: str, identifier: str) -> Any:
    name = database, schema, identifier
    if not all(isinstance(part, str) for part in name) or (database, schema) not in adapter.cache:
        return scan(adapter, *name)
    with adapter.cache.lock:
        cached = require(adapter.cache, "relations").get(tuple(part.lower() for part in name))
    matches = require(adapter, "_make_match")([cached.inner] if cached else [], *name)
    return matches[0] if matches else None
