"""dbt's adapter as the warehouse's connection. Stamps go through connections that no node uses."""

import contextlib
import contextvars
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import msgspec
from dbt.adapters.contracts.connection import Connection, ConnectionState
from dbt.adapters.factory import get_adapter
from dbt_common.exceptions import DbtBaseException, DbtRuntimeError

from runner.protocol import BigQueryTarget
from runner.sql import Name
from runner.warehouse.base import Forbidden, Kind, Sieve
from runner.worker.engine.dbt_core.events import Events
from runner.worker.engine.dbt_core.patches import require, wrap
from runner.worker.engine.dbt_core.relations import look_up_relations_by_key

T = TypeVar("T")
_CONNECTION = "dbt_runner_stamps"


class DbtConnection:
    # Most of dbt's errors are RuntimeErrors, but not all.
    faults: tuple[type[Exception], ...] = (DbtBaseException, RuntimeError, OSError)

    def __init__(self, config: Any, events: Events) -> None:
        self._config, self._target, self._adapter = config, config.credentials, get_adapter(config)
        self._events = events
        self._pool = ThreadPoolExecutor(config.threads, _CONNECTION)
        self._context = contextvars.copy_context()
        self.kind: str = self._target.type
        self.home: Name = tuple(filter(None, [self._target.database, self._target.schema]))

    def option(self, name: str) -> Any:
        return getattr(self._target, name, None)

    def _aside(self, work: Callable[[], T]) -> T:
        """dbt gives each thread one connection, so a query that must not use the caller's runs on another thread."""
        return self._pool.submit(lambda: self._context.copy().run(work)).result()

    def look_up(self, name: Name, count_rows: bool) -> tuple[Kind, int | None]:
        adapter, (database, schema, identifier) = self._adapter, (None, None, *name)[-3:]

        def look() -> tuple[Kind, int | None]:
            with adapter.connection_named(_CONNECTION):
                place = adapter.Relation.create(database, schema, quote_policy=adapter.config.quoting)
                listed = adapter.list_relations_without_caching(place)
                alike = [relation for relation in listed if relation.identifier.lower() == str(identifier).lower()]
                if not alike:
                    return "missing", None
                relation = next((relation for relation in alike if relation.identifier == identifier), alike[0])
                if relation.is_view or not count_rows:
                    return "view" if relation.is_view else "table", None
                return "table", int(adapter.execute(f"select count(*) from {relation}", fetch=True)[1][0][0])

        return self._aside(look)

    @contextlib.contextmanager
    def duckdb_cursor(self) -> Iterator[Any]:
        connection = Connection(type=self.kind, name=_CONNECTION, credentials=self._target)
        with contextlib.closing(self._adapter.connections.open(connection).handle) as handle:
            yield handle.cursor()

    def guard_duckdb(self, sieve: Sieve) -> None:
        self._sift("add_query", sieve)

    def bigquery_target(self) -> BigQueryTarget:
        return target_of(self._target)

    def bigquery_credentials(self) -> Any:
        from dbt.adapters.bigquery.credentials import create_google_credentials

        return create_google_credentials(self._target)

    def bigquery_scalar(self, sql: str, most_bytes: int | None) -> tuple[Any, dict[str, Any]]:
        from runner.worker.engine.dbt_core.bigquery import scalar

        return self._aside(lambda: scalar(self._adapter.connections, _CONNECTION, sql, most_bytes))

    def follow_bigquery_jobs(self, labels: Mapping[str, str | None]) -> None:
        from runner.worker.engine.dbt_core.bigquery import meter_queries

        meter_queries(self._config, labels, self._events)
        look_up_relations_by_key()

    def guard_bigquery(self, sieve: Sieve, check_request: Callable[[str, str, bytes], None]) -> None:
        def request(send: Callable[..., Any], method: str, url: str, **named: Any) -> Any:
            data = named.get("data") or b""
            with _as_dbts_error():
                check_request(method, url, data.encode() if isinstance(data, str) else data)
            return send(method, url, **named)

        def open_guarded(open_plainly: Callable[[Any], Any], connection: Any) -> Any:
            if connection.state != ConnectionState.OPEN:
                wrap(require(open_plainly(connection).handle, "_http"), "request", request)
            return connection

        self._sift("raw_execute", sieve)
        wrap(self._adapter.connections, "open", open_guarded)

    def _sift(self, method: str, sieve: Sieve) -> None:
        def execute(send: Callable[..., Any], sql: str, *args: Any, **named: Any) -> Any:
            with _as_dbts_error():
                sendable = sieve(str(sql))
            return send(sendable, *args, **named)

        wrap(self._adapter.connections, method, execute)


@contextlib.contextmanager
def _as_dbts_error() -> Iterator[None]:
    try:
        yield
    except Forbidden as refusal:
        raise DbtRuntimeError(str(refusal)) from None


def target_of(credentials: Any) -> BigQueryTarget:
    """For the supervisor to act as the same identity as dbt."""
    fields = {name: getattr(credentials, name, None) for name in BigQueryTarget.__annotations__}
    fields |= {"method": credentials.method.value, "project": credentials.execution_project or credentials.database}
    return msgspec.convert(msgspec.to_builtins(fields, enc_hook=str), BigQueryTarget)
