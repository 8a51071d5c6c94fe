"""Turns what dbt says and does into messages for the supervisor."""

import contextlib
import os
import re
import textwrap
import threading
import traceback
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from datetime import UTC, datetime
from typing import Any, cast

import click
from dbt_common.events.contextvars import log_contextvars
from dbt_common.exceptions import DbtBaseException

from runner import protocol
from runner.phrases import estimated_usd
from runner.project.plan import GOOD_STATUSES, UNDONE_STATUSES, NodeResult
from runner.records import Batch
from runner.worker.channel import Channel
from runner.worker.engine.base import Failure

_SEVERITIES = {"debug": "DEBUG", "info": "INFO", "warn": "WARNING", "error": "ERROR"}
# `node_finished` and `run_finished` say all of this, once.
_TOLD_ELSEWHERE = frozenset(
    """LogStartLine LogModelResult LogTestResult LogSeedResult LogSnapshotResult LogFunctionResult
    LogNodeNoOpResult LogNodeResult LogHookStartLine LogHookEndLine LogCancelLine LogSkipBecauseError
    LogStartBatch LogFreshnessResult FreshnessCheckComplete CatalogWritten SkippingDetails
    RunResultError RunResultErrorNoMessage RunResultFailure RunResultWarning
    RunResultWarningMessage SQLCompiledPath EndOfRunSummary StatsLine FinishedRunningStats Formatting
    MainEncounteredError MainStackTrace GenericExceptionOnRun InternalErrorOnRun UnableToPartialParse""".split()  # noqa: SIM905
)
# A batch's failure is its model's, and the adapter's link to a failed job is no second failure.
_INFORMATIVE = ("LogBatchResult", "AdapterEventError")


def tidy(text: str) -> str:
    # The compiled file is in a temporary folder, and gone by the time anyone reads this.
    text = re.sub(r"(?im)^[ \t]*compiled code at .*dbt-runner-.*$", "", click.unstyle(text))
    first, _, rest = text.strip().partition("\n")
    return f"{first}\n{textwrap.dedent(rest)}".strip()


@contextlib.contextmanager
def as_failure(kind: type[Exception] = DbtBaseException) -> Iterator[None]:
    try:
        yield
    except MemoryError:
        raise
    except kind as error:
        raise Failure(tidy(str(error)) or repr(error)) from None


class Events:
    """Called on dbt's own threads."""

    def __init__(self, channel: Channel, build_args: list[str]) -> None:
        self._channel = channel
        self._batch_errors: dict[str, str] = {}
        self._batch_rows: Counter[str] = Counter()
        self._billed: defaultdict[str | None, Counter[str]] = defaultdict(Counter)
        # The sizes of the tables that were read by queries whose bytes BigQuery hid.
        self._bounds: Counter[str | None] = Counter()
        self._referenced: defaultdict[str | None, set[tuple[str, ...]]] = defaultdict(set)
        self._counting = threading.Lock()
        wishes = [os.environ.get(f"DBT_{name}", "").lower() for name in ("DEBUG", "LOG_LEVEL")]
        self.shows_debug = bool({"1", "true", "debug"}.intersection(wishes)) or bool(
            {"--debug", "-d", "debug"}.intersection(build_args)
        )

    def forward(self, event: Any) -> None:
        try:
            info = event.info
            if info.level == "debug" and not self.shows_debug:
                return
            if info.name == "GenericExceptionOnRun":
                self._batch_errors.setdefault(event.data.unique_id, event.data.exc)
            if info.name not in _TOLD_ELSEWHERE and (text := tidy(info.msg)):
                severity = "INFO" if info.name in _INFORMATIVE else _SEVERITIES.get(info.level, "DEBUG")
                self._channel.send(protocol.LogLine(severity, text, info.name))
        except Exception as bug:
            # Raised from a callback, it would hang dbt or fail a model that was built.
            self._channel.send(protocol.LogLine("WARNING", f"One of dbt's messages could not be passed on: {bug!r}"))

    def report_bug(self) -> None:
        self._channel.send(protocol.LogLine("ERROR", traceback.format_exc()))

    def node_started(self, node: Any) -> None:
        self._channel.check_lease()
        self._channel.send(protocol.NodeStarted(node.unique_id))

    def node_finished(self, result: Any, started_at: float, notes: Mapping[str, object] | None = None) -> None:
        node, status = result.node, str(result.status)
        report = {
            "status": status,
            **(notes or {}),
            "seconds": round(datetime.now(UTC).timestamp() - started_at, 3),
            "started_at": round(started_at, 3),
            "thread": result.thread_id,
            "file": node.original_file_path,
            **_rows_and_job(result),
            **self._billed.pop(node.unique_id, Counter()),
        }
        if node.unique_id in self._batch_rows:
            report["rows"] = self._batch_rows[node.unique_id]
        if getattr(node, "is_ephemeral_model", False):
            report["is_ephemeral"] = True
        if status == "warn" or status not in GOOD_STATUSES | UNDONE_STATUSES:
            cause = self._batch_errors.get(node.unique_id) if result.batch_results else None
            report["message"] = tidy(": ".join(filter(None, [result.message, cause])))
            if sql := getattr(node, "compiled_code", None):
                report["compiled_sql"] = sql
        self._send_result(node.unique_id, report)

    @contextlib.contextmanager
    def attributing_to(self, step_id: str) -> Iterator[None]:
        self._channel.check_lease()
        self._channel.send(protocol.NodeStarted(step_id))
        # A macro can raise anything, and dbt too counts that as the operation's failure.
        with log_contextvars(node_info={"unique_id": step_id}), as_failure(Exception):
            yield

    def step_finished(self, unique_id: str, result: NodeResult, started_at: float | None) -> None:
        report: dict[str, Any] = {**result, **self._billed.pop(unique_id, Counter())}
        if started_at:
            seconds = round(datetime.now(UTC).timestamp() - started_at, 3)
            report |= {"started_at": round(started_at, 3), "seconds": seconds, "thread": "main"}
        self._send_result(unique_id, report)

    def _send_result(self, unique_id: str, report: dict[str, Any]) -> None:
        if bound := self._bounds.pop(unique_id, 0):
            report |= {"bytes_billed": report.get("bytes_billed", 0) + bound, "bytes_billed_is_bound": True}
        if "bytes_billed" in report:
            report["estimated_usd"] = estimated_usd(report["bytes_billed"])
        self._channel.send(protocol.NodeFinished(unique_id, cast(NodeResult, report)))

    def query_finished(
        self, node: str | None, counts: dict[str, int | None], read: Iterable[tuple[str, ...]], bound: int
    ) -> None:
        """`bound` is the most that it billed besides what `counts` shows."""
        known = {name: value or 0 for name, value in counts.items()}
        with self._counting:
            self._billed[node].update(known)
            self._referenced[node].update(read)
            self._bounds[node] += bound
        if bound or any(known.values()):
            self._channel.send(protocol.Billed(known["bytes_billed"] + bound, known["slot_ms"], is_bound=bound > 0))

    def forget_references(self, node: str) -> None:
        self._referenced.pop(node, None)

    def spent_by(self, node: str) -> tuple[int, set[tuple[str, ...]]]:
        """The bytes that its queries are known to have billed, and the tables that BigQuery says they read."""
        return self._billed.get(node, Counter())["bytes_billed"], self._referenced.pop(node, set())

    def batch_finished(self, result: Any) -> None:
        node = result.node
        if rows := _rows_and_job(result).get("rows"):
            with self._counting:
                self._batch_rows[node.unique_id] += rows
        if str(result.status) == "error" and result.message != "ERROR":
            self._batch_errors.setdefault(node.unique_id, result.message)


def as_batch(batch: tuple[datetime, datetime]) -> Batch:
    return batch[0].isoformat(), batch[1].isoformat()


def _rows_and_job(result: Any) -> dict[str, Any]:
    response = result.adapter_response or {}
    rows, job_id = response.get("rows_affected"), response.get("job_id")
    found: dict[str, Any] = {"rows": int(rows)} if isinstance(rows, int | float) and rows >= 0 else {}
    return found | ({"job_id": job_id} if job_id else {})
