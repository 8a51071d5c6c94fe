"""Stands between dbt and the warehouse during a pull request's check, and lets nothing write outside its datasets."""

import json
import re
import threading
from collections.abc import Callable, Iterable
from typing import Any
from urllib.parse import unquote, urlsplit

from dbt.adapters.contracts.connection import ConnectionState
from dbt.adapters.factory import get_adapter
from dbt_common.events.contextvars import get_node_info
from dbt_common.exceptions import DbtRuntimeError

from runner.project.plan import display_name
from runner.sql import Name
from runner.worker.ci.guard import CannotSeparate, Territory, plain, sift
from runner.worker.engine.dbt_core.patches import require, wrap

_MEMBER = re.compile(r"/projects/([^/]+)/datasets/([^/]+)/(tables|routines)(/[^/:]+)?$")
_JOB = re.compile(r"/projects/[^/]+/(jobs(/[^/]+/cancel)?|queries)$")
# Some versions of dbt-duckdb stage a snapshot in the default schema, which is production's.
_UNPLACED_STAGING = re.compile(r'create\s+table\s+(?="\w+__dbt_tmp\w*"\s)')
_DESTINATION = re.compile(rb'(?<!\\)"destinationTable": ?(\{[^{}]*\})')


class WriteGuard:
    def __init__(self, config: Any, skipped: dict[str, list[str]]) -> None:
        # Until they are known, nothing may be written.
        self._datasets: set[str] = set()
        self._tables: set[Name] = set()
        self._connections = get_adapter(config).connections
        self._dialect, self._home = config.credentials.type, config.credentials.database
        self._skipped = skipped
        self._session = threading.local()

    def install(self) -> None:
        if self._dialect == "bigquery":
            wrap(self._connections, "raw_execute", self._sift)
            wrap(self._connections, "open", self._open)
        else:
            wrap(self._connections, "add_query", self._sift)

    def allow(self, datasets: Iterable[str], relations: Iterable[Any]) -> None:
        self._datasets.update(datasets)
        self._tables.update((each.schema.lower(), plain(each.identifier, self._dialect).lower()) for each in relations)

    def _is_own(self, place: Name) -> bool:
        if self._dialect == "duckdb":
            place, datasets = tuple(part.lower() for part in place), {name.lower() for name in self._datasets}
        else:
            datasets = self._datasets
        home = plain(self._home, self._dialect).lower()
        return bool(place) and place[-1] in datasets and ".".join(place[:-1]).lower() in ("", home, self._home)

    def _sift(self, execute: Callable[..., Any], sql: str, *args: Any, **named: Any) -> Any:
        return execute(self.sendable(sql), *args, **named)

    def sendable(self, sql: str) -> str:
        """What is left out is noted under the present node's name."""
        node, session = get_node_info().get("unique_id", "the project"), self._session
        # A temporary table lasts for one script on BigQuery, and for one node on DuckDB.
        if self._dialect == "bigquery" or getattr(session, "node", None) != node:
            session.node, session.temporary = node, set()
        try:
            sifted = sift(
                _UNPLACED_STAGING.sub("create temporary table ", str(sql), count=1),
                self._dialect,
                Territory(self._is_own, self._tables, session.temporary),
            )
        except CannotSeparate as problem:
            raise DbtRuntimeError(str(problem)) from None
        if sifted.skipped:
            known = self._skipped.setdefault(display_name(node), [])
            known += [each for each in dict.fromkeys(sifted.skipped) if each not in known]
        return sifted.sql

    def _open(self, open_plainly: Callable[[Any], Any], connection: Any) -> Any:
        if connection.state != ConnectionState.OPEN:
            wrap(require(open_plainly(connection).handle, "_http"), "request", self._request)
        return connection

    def _request(self, send: Callable[..., Any], method: str, url: str, **named: Any) -> Any:
        """The adapter also writes with no SQL, as `drop_relation` and `copy_table` do."""
        path, data = unquote(urlsplit(url).path), named.get("data") or b""
        if member := _MEMBER.search(path):
            places = [member.groups()[:2]]
        elif _JOB.search(path) or "upload_id" in url:
            tables = map(json.loads, _DESTINATION.findall(data.encode() if isinstance(data, str) else data))
            places = [(table["projectId"], table["datasetId"]) for table in tables]
        else:
            places = [()]
        if method != "GET" and not all(map(self._is_own, places)):
            raise DbtRuntimeError(f"A pull request's check may not write outside its own datasets: {method} {path}")
        return send(method, url, **named)
