"""What dbt found of a source's freshness, as the runner reports it."""

from typing import Any

from runner.phrases import duration
from runner.plan import NodeResult
from runner.worker.dbt.events import tidy


def as_result(found: Any, only_warns: bool) -> NodeResult:
    source, status = found.node, str(found.status)
    result = NodeResult(
        status="warn" if only_warns and status != "pass" else status,
        seconds=round(found.execution_time, 3),
        file=source.original_file_path,
    )
    if status in ("warn", "error"):
        limit = getattr(source.freshness, f"{status}_after")
        # dbt dates an empty table to the year 1.
        age = "It has no rows" if found.max_loaded_at.year == 1 else f"Its newest row is {duration(found.age)} old"
        result["message"] = (
            f"{age}, and {status}_after is {limit.count} {limit.period}{'' if limit.count == 1 else 's'}."
        )
    elif status != "pass":
        result["message"] = tidy(found.message or status)
    return result
