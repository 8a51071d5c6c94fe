"""Labels each of dbt's BigQuery jobs, sees it to its end and counts what it billed.

A job is run again only once it is known to have failed. A request is repeated through a passing fault, and since a job
keeps its id, BigQuery cannot start it twice.
"""

import copy
import dataclasses
import re
import sys
import threading
import time
from collections.abc import Callable, Mapping
from typing import Any
from urllib.parse import parse_qs, urlsplit

import requests
from dbt.adapters.bigquery.retry import RetryFactory
from dbt.adapters.contracts.connection import ConnectionState
from dbt.adapters.events.logging import AdapterLogger
from dbt.adapters.factory import get_adapter
from dbt_common.events.contextvars import get_node_info
from dbt_common.exceptions import DbtDatabaseError
from dbt_common.invocation import get_invocation_id
from google.api_core.exceptions import BadRequest, GoogleAPIError, RetryError
from google.api_core.retry import Retry, exponential_sleep_generator
from google.auth.exceptions import GoogleAuthError
from google.cloud.bigquery import QueryJobConfig
from requests import RequestException

from runner.google.errors import PASSING_REASONS, Refusal, is_outage, raise_if_passing
from runner.sql.templates import may_be_script
from runner.warehouse.base import LEAST_BILLED
from runner.worker.engine.dbt_core.events import Events
from runner.worker.engine.dbt_core.patches import MissingName, patch, require, wrap
from runner.worker.engine.dbt_core.tracer import job_id

_PATIENCE_SECONDS = 600
_CANCEL_SECONDS = 120
CALL_ERRORS = (GoogleAPIError, GoogleAuthError, RequestException)
_log = AdapterLogger("BigQuery")


class JobGuard:
    def __init__(self, config: Any) -> None:
        self._connections = get_adapter(config).connections
        self._target = config.credentials

    def install(self) -> None:
        connections = self._connections
        # By version, dbt's own retry waits on the failed job again, or starts another beside one that may still run.
        patch(connections, "_retry", RetryFactory(dataclasses.replace(self._target, job_retries=0)))
        wrap(connections, "open", self._open)
        wrap(connections, "raw_execute", self._query)
        wrap(connections, "generate_job_id", self._name_job)
        wrap(connections, "copy_bq_table", self._transfer)
        wrap(connections, "write_dataframe_to_table", self._transfer)

    @property
    def _started(self) -> list[str]:
        """The ids of this thread's jobs, oldest first."""
        started: list[str] = self._connections.jobs_by_thread[self._connections.get_thread_identifier()]
        return started

    def _name_job(self, generate: Callable[[], str]) -> str:
        """A receipt has the id, less the number of the try."""
        generate()
        if named := job_id.get():
            self._started[-1] = f"{named}_{sum(each.startswith(named) for each in self._started)}"
        return self._started[-1]

    def _open(self, open_plainly: Callable[[Any], Any], connection: Any) -> Any:
        if connection.state != ConnectionState.OPEN:
            client = open_plainly(connection).handle
            repeat_requests(client, self._target.job_retry_deadline_seconds or _PATIENCE_SECONDS)
            wrap(client, "copy_table", self._start_tracked)
            wrap(client, "load_table_from_file", self._start_tracked)
        return connection

    def _start_tracked(self, start: Callable[..., Any], *args: Any, job_config: Any = None, **named: Any) -> Any:
        """dbt labels only its queries, and the supervisor finds jobs by this label."""
        if job_config is not None:
            job_config.labels = job_config.labels | {"dbt_invocation_id": get_invocation_id()}
        job = start(*args, job_config=job_config, **named)
        if job.job_id not in self._started:
            self._started.append(job.job_id)
        return job

    def _query(
        self,
        execute: Callable[..., Any],
        sql: str,
        use_legacy_sql: bool = False,
        limit: int | None = None,
        **named: Any,
    ) -> Any:
        def results_of(job: Any) -> Any:
            with self._connections.exception_handler(sql):
                return job, job.result(max_results=limit)

        return self._see_through(lambda: execute(sql, use_legacy_sql, limit, **named), results_of)

    def _transfer(self, transfer: Callable[..., None], *args: Any, **named: Any) -> None:
        self._see_through(lambda: transfer(*args, **named), lambda _: None)

    def _see_through(self, run: Callable[[], Any], results_of: Callable[[Any], Any]) -> Any:
        connection = self._connections.get_thread_connection()
        reruns, pauses = self._target.job_retries or 0, exponential_sleep_generator(2, 30)
        while True:
            before = len(self._started)
            try:
                return run()
            except (DbtDatabaseError, *CALL_ERRORS):
                job = _settle(connection.handle, self._started[-1]) if self._started[before:] else None
                if job and not job.error_result:
                    # Only its answer was lost. Failing the node would have a retry do its work twice.
                    return results_of(job)
                if not (job and reruns and job.error_result.get("reason") in PASSING_REASONS) or _may_be_script(job):
                    raise
                time.sleep(next(pauses))
                # dbt closes the connection when it is stopped or fails fast.
                if connection.state != ConnectionState.OPEN:
                    raise
                _log.warning(f"Job {job.job_id} failed with {job.error_result['reason']}. Running it again.")
                reruns -= 1


def _settle(client: Any, name: str) -> Any:
    """The job once it has ended, cancelled if need be. None when BigQuery does not say: the supervisor then ends it."""
    deadline = time.monotonic() + _CANCEL_SECONDS
    try:
        job = client.get_job(name, retry=None)
        if job.state != "DONE":
            job.cancel(retry=None)
        while not job.done(retry=None):
            if time.monotonic() >= deadline:
                return None
            time.sleep(1)
    except CALL_ERRORS:
        return None
    return job


def _may_be_script(job: Any) -> bool:
    """One statement fails whole. A script keeps what its earlier statements did."""
    if job.job_type != "query":
        return False
    if job.statement_type:
        return bool(job.statement_type == "SCRIPT")
    return bool(job.num_child_jobs or may_be_script(job.query))


_RESULTS = re.compile(r"(.*/projects/[^/]+)/queries/([^/?]+)")


def repeat_requests(client: Any, seconds: float) -> None:
    session = require(client, "_http")
    require(session, "_auth_request").session.hooks["response"].append(raise_if_passing)
    send = session.request

    def job_has_failed(url: str) -> bool:
        """A request for a failed job's results gets the job's own error, for ever."""
        if not (found := _RESULTS.match(url)):
            return False
        location = parse_qs(urlsplit(url).query).get("location")
        job = send("GET", f"{found[1]}/jobs/{found[2]}", params={"location": location})
        return bool(job.ok and job.json().get("status", {}).get("errorResult"))

    def attempt(method: str, url: str, **named: Any) -> Any:
        response = send(method, url, **named)
        if not response.ok and (refusal := Refusal.of(response)).is_passing:
            if job_has_failed(url):
                # With its reason, the client would take it for a fault of the request and ask again.
                raise BadRequest(refusal.message, errors=[{"reason": "jobFailed", "message": refusal.message}])
            response.raise_for_status()
        return response

    def request(method: str, url: str, **named: Any) -> Any:
        try:
            return Retry(is_outage, initial=0.5, maximum=30, timeout=seconds)(attempt)(method, url, **named)
        except RetryError as spent:
            if isinstance(spent.cause, requests.HTTPError):
                return spent.cause.response
            raise spent.cause from None

    patch(session, "request", request)


def scalar(connections: Any, connection_name: str, sql: str, most_bytes: int | None) -> tuple[Any, dict[str, Any]]:
    """The value, and the job's statistics. The thread's connection stays open, to spare the next query a token."""
    connection, target = connections.set_connection_name(connection_name), connections.profile.credentials
    connection.credentials = copy.copy(target)
    connection.credentials.maximum_bytes_billed = min(
        filter(None, [most_bytes, target.maximum_bytes_billed]), default=None
    )
    connection.handle.default_query_job_config = QueryJobConfig(use_query_cache=False)
    job, rows = connections.raw_execute(sql)
    return next(iter(rows))[0], require(job, "_properties").get("statistics", {})


_MOST_LABEL = 63


def meter_queries(config: Any, labels: Mapping[str, str | None], events: Events) -> None:
    JobGuard(config).install()
    connections = get_adapter(config).connections
    own_labels, execute = connections.get_labels_from_query_comment, connections.raw_execute
    counted = threading.local()

    def all_labels() -> dict[str, str]:
        ours = {**labels, "node": get_node_info().get("unique_id")}
        # The project's own labels win.
        return {f"dbt_runner_{name}": _label(value) for name, value in ours.items() if value} | dict(own_labels())

    def execute_and_count(*args: Any, **named: Any) -> Any:
        job, rows = execute(*args, **named)
        counted.calls = 1
        if not job.dry_run:
            billed, bound = bill_of(job, connections.get_thread_connection().handle)
            counts = {"bytes_billed": billed, "bytes_processed": job.total_bytes_processed, "slot_ms": job.slot_millis}
            read = [(table.project, table.dataset_id, table.table_id) for table in job.referenced_tables]
            events.query_finished(get_node_info().get("unique_id"), counts, read, bound)
        return job, rows

    def execute_if_counted(run: Callable[..., Any], *args: Any, **named: Any) -> Any:
        counted.calls = 0
        answer = run(*args, **named)
        if not counted.calls:
            raise MissingName("dbt-bigquery no longer sends its queries through raw_execute, where they are metered.")
        return answer

    patch(connections, "get_labels_from_query_comment", all_labels)
    patch(connections, "raw_execute", execute_and_count)
    wrap(connections, "execute", execute_if_counted)


def _label(text: str) -> str:
    # Names differ at their end.
    return re.sub(r"[^a-z0-9_-]", "_", text.lower())[-_MOST_LABEL:]


def bill_of(job: Any, client: Any) -> tuple[int, int]:
    """The bytes that BigQuery shows, and the most that it may have billed besides."""
    statements = _statements_of(job, client)
    if not (hidden := [each for each in statements if _is_hidden(each)]):
        return job.total_bytes_billed or 0, 0
    # BigQuery refuses a statement that would pass the job's own limit.
    bounds = (min(_bound(each, client), job.maximum_bytes_billed or sys.maxsize) for each in hidden)
    return sum(each.total_bytes_billed or 0 for each in statements), sum(bounds)


def _statements_of(job: Any, client: Any) -> list[Any]:
    """Each statement of a script is billed apart, and only its own job names the tables that it read."""
    if not job.num_child_jobs:
        return [job]
    try:
        children = client.list_jobs(project=job.project, parent_job=job.job_id, retry=None)
        return [child for child in children if child.job_type == "query"] or [job]
    except CALL_ERRORS:
        return [job]


def _is_hidden(job: Any) -> bool:
    policies = require(job, "_properties").get("statistics", {}).get("rowLevelSecurityStatistics", {})
    is_free = job.statement_type == "CREATE_VIEW"
    return bool(policies.get("rowLevelSecurityApplied")) and not (job.total_bytes_billed or is_free)


def _bound(job: Any, client: Any) -> int:
    sizes = {str(table): _size_of(table, client) for table in job.referenced_tables}
    if (unknown := [name for name, size in sizes.items() if size is None]) or not sizes:
        what = f"the size of {', '.join(unknown)}" if unknown else "which tables it read"
        _log.warning(
            f"A row access policy hides what job {job.job_id} billed, and BigQuery does not tell {what}. "
            "That part is missing from the cost and the budget."
        )
    return sum(filter(None, sizes.values()))


def _size_of(reference: Any, client: Any) -> int | None:
    try:
        table = client.get_table(reference, retry=None)
    except CALL_ERRORS:
        return None
    if table.table_type == "VIEW":
        return 0
    if table.table_type == "EXTERNAL" or table.num_bytes is None:
        return None
    buffered = table.streaming_buffer and table.streaming_buffer.estimated_bytes
    return max(int(table.num_bytes + (buffered or 0)), LEAST_BILLED)
