"""Gives the ledger its view of the warehouse, through connections that no node uses."""

import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any, TypeVar

import msgspec
from dbt.adapters.contracts.connection import Connection
from dbt.adapters.factory import get_adapter
from dbt_common.exceptions import DbtBaseException

from runner.protocol import BigQueryTarget
from runner.sql import Name
from runner.warehouse.base import Catalog
from runner.warehouse.other import Found, OtherCatalog

if TYPE_CHECKING:
    from runner.worker.ci.datasets import Shelf

_T = TypeVar("_T")
_CONNECTION = "dbt_runner_stamps"
# Most of dbt's errors are RuntimeErrors, but not all.
_FAULTS = (DbtBaseException, RuntimeError, OSError)


def catalog_for(config: Any) -> Catalog:
    """It connects when it is first used. Each warehouse's libraries are imported only for that warehouse."""
    adapter, credentials = get_adapter(config), config.credentials
    if credentials.type == "duckdb" and not getattr(credentials, "remote", None):
        from runner.warehouse.duckdb import DuckDbCatalog

        return DuckDbCatalog(functools.partial(_duckdb_cursor, adapter, credentials), _FAULTS)
    if credentials.type == "bigquery":
        from dbt.adapters.bigquery.credentials import create_google_credentials

        from runner.warehouse.bigquery.metadata import GoogleMetadata
        from runner.warehouse.bigquery.warehouse import BigQueryCatalog
        from runner.worker.engine.dbt_core.bigquery import scalar

        target = connection_of(credentials)
        query = functools.partial(_Aside(config.threads).run, scalar, adapter.connections, _CONNECTION)
        return BigQueryCatalog(
            target["project"], GoogleMetadata(target, lambda: create_google_credentials(credentials)), query
        )
    return other_catalog(config)


def shelf_for(config: Any) -> "Shelf":
    from runner.worker.ci.datasets import BigQueryShelf, DuckDbShelf

    credentials = config.credentials
    if credentials.type == "bigquery":
        return BigQueryShelf(connection_of(credentials), credentials.database)

    def execute(sql: str) -> list[Any]:
        with _duckdb_cursor(get_adapter(config), credentials) as cursor:
            return list(cursor.execute(sql).fetchall())

    return DuckDbShelf(execute, credentials.database)


def other_catalog(config: Any) -> Catalog:
    from sqlglot import Dialect

    credentials, aside = config.credentials, _Aside(config.threads)
    return OtherCatalog(
        credentials.type if Dialect.get(credentials.type) else "",
        tuple(filter(None, [credentials.database, credentials.schema])),
        functools.partial(aside.run, _look_up, get_adapter(config)),
        _FAULTS,
    )


class _Aside:
    """dbt gives each thread one connection, so a query that must not use the caller's runs on another thread."""

    def __init__(self, threads: int) -> None:
        self._pool = ThreadPoolExecutor(threads, _CONNECTION)
        self._context = contextvars.copy_context()

    def run(self, work: Callable[..., _T], *args: Any) -> _T:
        return self._pool.submit(self._context.copy().run, work, *args).result()


@contextlib.contextmanager
def _duckdb_cursor(adapter: Any, credentials: Any) -> Iterator[Any]:
    connection = Connection(type=credentials.type, name=_CONNECTION, credentials=credentials)
    with contextlib.closing(adapter.connections.open(connection).handle) as handle:
        yield handle.cursor()


def _look_up(adapter: Any, name: Name, count_rows: bool) -> Found:
    database, schema, identifier = (None, None, *name)[-3:]
    with adapter.connection_named(_CONNECTION):
        place = adapter.Relation.create(database, schema, quote_policy=adapter.config.quoting)
        listed = adapter.list_relations_without_caching(place)
        alike = [relation for relation in listed if relation.identifier.lower() == str(identifier).lower()]
        if not alike:
            return "missing", None
        relation = next((relation for relation in alike if relation.identifier == identifier), alike[0])
        if relation.is_view:
            return "view", None
        if not count_rows:
            return "table", None
        return "table", int(adapter.execute(f"select count(*) from {relation}", fetch=True)[1][0][0])


def connection_of(target: Any) -> BigQueryTarget:
    fields = {name: getattr(target, name, None) for name in BigQueryTarget.__annotations__}
    fields |= {"method": target.method.value, "project": target.execution_project or target.database}
    return msgspec.convert(msgspec.to_builtins(fields, enc_hook=str), BigQueryTarget)
