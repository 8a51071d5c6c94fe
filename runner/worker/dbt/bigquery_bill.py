"""What a query billed. Under a row access policy BigQuery charges for the bytes, and does not say how many."""

from typing import Any

from dbt.adapters.events.logging import AdapterLogger

from runner.worker.dbt.bigquery_jobs import CALL_ERRORS
from runner.worker.dbt.patches import require

_LEAST_FOR_A_TABLE = 10 * 2**20
_log = AdapterLogger("BigQuery")


def bill_of(job: Any, client: Any) -> tuple[int, int]:
    """The bytes that BigQuery shows, and the most that it may have billed besides."""
    statements = _statements_of(job, client)
    if not (hidden := [each for each in statements if _is_hidden(each)]):
        return job.total_bytes_billed or 0, 0
    return sum(each.total_bytes_billed or 0 for each in statements), sum(_bound(each, client) for each in hidden)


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
    return bool(policies.get("rowLevelSecurityApplied")) and not job.total_bytes_billed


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
    return max(int(table.num_bytes + (buffered or 0)), _LEAST_FOR_A_TABLE)
