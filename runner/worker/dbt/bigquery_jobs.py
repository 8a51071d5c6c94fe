"""Sees each of dbt's BigQuery jobs to its end, and runs it again only once it is known to have failed."""

import dataclasses
import time
from collections.abc import Callable
from typing import Any

from dbt.adapters.bigquery.retry import RetryFactory
from dbt.adapters.contracts.connection import ConnectionState
from dbt.adapters.events.logging import AdapterLogger
from dbt.adapters.factory import get_adapter
from dbt_common.exceptions import DbtDatabaseError
from dbt_common.invocation import get_invocation_id
from google.api_core.exceptions import GoogleAPIError
from google.api_core.retry import exponential_sleep_generator
from google.auth.exceptions import GoogleAuthError
from requests import RequestException

from runner.google.errors import PASSING_REASONS
from runner.worker.dbt.bigquery_requests import repeat_requests
from runner.worker.dbt.patches import patch, wrap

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
        wrap(connections, "copy_bq_table", self._transfer)
        wrap(connections, "write_dataframe_to_table", self._transfer)

    @property
    def _started(self) -> list[str]:
        """The ids of this thread's jobs, oldest first."""
        started: list[str] = self._connections.jobs_by_thread[self._connections.get_thread_identifier()]
        return started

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


def _settle(client: Any, job_id: str) -> Any:
    """The job once it has ended, cancelled if need be. None when BigQuery does not say: the supervisor then ends it."""
    deadline = time.monotonic() + _CANCEL_SECONDS
    try:
        job = client.get_job(job_id, retry=None)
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
    return bool(job.num_child_jobs or ";" in job.query.strip().rstrip(";"))
