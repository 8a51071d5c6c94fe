"""Labels each BigQuery job, and reports what it billed. A node's `adapter_response` knows only one of its jobs."""

import re
import threading
from collections.abc import Callable, Mapping
from typing import Any

from dbt.adapters.factory import get_adapter
from dbt_common.events.contextvars import get_node_info

from runner.worker.dbt.events import Events
from runner.worker.dbt.patches import MissingName, patch, wrap

_MOST_LABEL = 63


def meter_queries(config: Any, labels: Mapping[str, str | None], events: Events) -> None:
    # Imported here, since they load the BigQuery adapter.
    from runner.worker.dbt.bigquery_bill import bill_of
    from runner.worker.dbt.bigquery_jobs import JobGuard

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
