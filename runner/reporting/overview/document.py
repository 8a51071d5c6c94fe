"""What the overview remembers. Runs may be added in any order, and more than once."""

from collections import Counter
from collections.abc import Mapping
from datetime import datetime

import msgspec

from runner.phrases import timestamp
from runner.project.plan import NodeResult, has_run, is_failure, is_good
from runner.reporting.history import HistoryEntry, Job
from runner.reporting.trends import is_relation

DOCUMENT, PAGE = "overview.json", "overview.html"
RUNS_KEPT, MOST_JOBS = 30, 100
# Outcomes that only the overview gives: a run's lease has lapsed, or it named none.
KILLED, UNKNOWN = "killed", "running or killed"
UNFINISHED = ("running", KILLED, UNKNOWN)
_DAYS_KEPT, _DAYS_KEPT_IF_ONLY_REFUSED = 90, 7
_LONGEST_MESSAGE = 300


def seconds_of(time: str) -> float:
    return datetime.fromisoformat(time).timestamp()


class PastRun(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    # Its name in the history.
    entry: str
    run_id: str
    started_at: str
    outcome: str
    # When it ended, or else when it began to build.
    at: str
    seconds: float | None = None
    message: str | None = None
    warnings: int = 0
    bytes_billed: int = 0
    bytes_billed_is_bound: bool = False
    saved_bytes: int = 0
    saved_seconds: float = 0
    report: str | None = None

    @classmethod
    def of(cls, name: str, entry: HistoryEntry, outcome: str) -> "PastRun":
        message = entry.message if outcome != "succeeded" else None
        return cls(
            entry=name,
            run_id=entry.run_id,
            started_at=entry.started_at,
            outcome=outcome,
            at=entry.finished_at or entry.written_at or entry.started_at,
            seconds=entry.seconds,
            message=message and message[:_LONGEST_MESSAGE] + "..." * (len(message) > _LONGEST_MESSAGE),
            warnings=entry.counts.get("warn", 0),
            bytes_billed=entry.bytes_billed,
            bytes_billed_is_bound=entry.bytes_billed_is_bound,
            saved_bytes=entry.saved_bytes or 0,
            saved_seconds=entry.saved_seconds or 0,
            # The page is written only when a run ends.
            report=entry.report if entry.finished_at else None,
        )


class JobRuns(msgspec.Struct):
    job: Job
    # Newest first.
    runs: list[PastRun] = []
    last_success: PastRun | None = None

    def add(self, run: PastRun) -> None:
        runs = {each.entry: each for each in self.runs}
        if run.entry not in runs or runs[run.entry].outcome in UNFINISHED:
            runs[run.entry] = run
        self.runs = sorted(runs.values(), key=lambda each: each.entry)[:RUNS_KEPT]
        if run.outcome == "succeeded" and (not self.last_success or run.at > self.last_success.at):
            self.last_success = run

    @property
    def last(self) -> PastRun | None:
        """The last run to end, which may have started before one that was refused."""
        return max((run for run in self.runs if run.outcome != "running"), key=lambda run: run.at, default=None)

    @property
    def running(self) -> list[PastRun]:
        return [run for run in self.runs if run.outcome == "running"]

    @property
    def is_troubled(self) -> bool:
        return bool(self.last and self.last.outcome != "succeeded")


class Table(msgspec.Struct, omit_defaults=True):
    """Times are in seconds since 1970, and 0 for never."""

    node: str
    built_at: float = 0
    run_id: str = ""
    # The name of that run's job, and what the build took.
    job: str = ""
    seconds: float = 0
    bytes_billed: int = 0
    bytes_billed_is_bound: bool = False
    reused_at: float = 0
    failed_at: float = 0

    @property
    def has_failed(self) -> bool:
        return self.failed_at > max(self.built_at, self.reused_at)


class Overview(msgspec.Struct):
    jobs: dict[str, JobRuns] = {}
    # By target, and then by unique id.
    tables: dict[str, dict[str, Table]] = {}
    docs: str | None = None
    # The generation of each history entry as it was read, or "" once it cannot change.
    seen: dict[str, str] = {}
    # Whether every job's latest runs have been read.
    is_whole: bool = False
    # New with each write. The page repeats it, to show which document it was made from.
    edition: str = ""

    def add_run(self, name: str, entry: HistoryEntry, outcome: str) -> None:
        job = entry.of_job
        self.jobs.setdefault(job.key, JobRuns(job)).add(PastRun.of(name, entry, outcome))
        self.docs = entry.docs or self.docs

    def add_tables(self, entry: HistoryEntry, target: str | None, nodes: Mapping[str, NodeResult]) -> None:
        tables, run_at = self.tables.setdefault(target or "", {}), seconds_of(entry.finished_at or entry.started_at)
        for node, result in nodes.items():
            if not is_relation(node) or result.get("is_ephemeral"):
                # It may have been a table once.
                tables.pop(node, None)
                continue
            table = tables.get(node) or Table(node)
            at = round(result["started_at"] + result.get("seconds", 0), 3) if "started_at" in result else run_at
            if "reused_from" in result:
                if not table.built_at and at > table.reused_at:
                    table.run_id = result["reused_from"]
                    table.seconds, table.bytes_billed = result.get("saved_seconds", 0), result.get("saved_bytes", 0)
                table.reused_at = max(at, table.reused_at)
            elif is_failure(result):
                table.failed_at = max(at, table.failed_at)
            elif is_good(result) and has_run(result) and at >= table.built_at:
                table.built_at, table.run_id, table.job = at, entry.run_id, entry.of_job.name
                table.seconds, table.bytes_billed = result.get("seconds", 0), result.get("bytes_billed", 0)
                table.bytes_billed_is_bound = result.get("bytes_billed_is_bound", False)
            else:
                continue
            tables[node] = table

    def forget_the_old(self) -> None:
        """Counted from the latest run, so that a store that has stood still keeps its last state."""
        if not self.jobs:
            return
        latest = max(seconds_of(row.runs[0].at) for row in self.jobs.values())

        def is_recent(row: JobRuns) -> bool:
            # A mistyped selection makes a row of its own, which no later run mends.
            is_typo = not row.last_success and all(run.outcome == "refused" for run in row.runs)
            return row.runs[0].at >= timestamp(latest - 86400 * (_DAYS_KEPT_IF_ONLY_REFUSED if is_typo else _DAYS_KEPT))

        rows = list(filter(is_recent, self.jobs.values()))
        # One job's many one-off selections must push out neither another job nor a failure.
        rows.sort(key=lambda row: (row.is_troubled, len(row.runs) > 1, row.runs[0].at), reverse=True)
        places, place_of = Counter[str | None](), {}
        for row in rows:
            places[row.job.cloud_run_job] += 1
            place_of[row.job] = places[row.job.cloud_run_job]
        self.jobs = {row.job.key: row for row in sorted(rows, key=lambda row: place_of[row.job])[:MOST_JOBS]}
        since = latest - 86400 * _DAYS_KEPT
        kept = {
            target: {node: t for node, t in tables.items() if max(t.built_at, t.reused_at, t.failed_at) >= since}
            for target, tables in self.tables.items()
        }
        self.tables = {target: tables for target, tables in kept.items() if tables}

    @property
    def rows(self) -> list[JobRuns]:
        """The jobs, with those in trouble first."""
        return [row for row in self._in_order() if not self._is_superseded(row)]

    @property
    def superseded(self) -> list[JobRuns]:
        return list(filter(self._is_superseded, self._in_order()))

    def _in_order(self) -> list[JobRuns]:
        return sorted(self.jobs.values(), key=lambda row: (not row.is_troubled, str(row.job)))

    def _is_superseded(self, row: JobRuns) -> bool:
        """Runs with no selection on record give way to a later run of their Cloud Run job that has one."""
        others = (each for each in self.jobs.values() if each.job.cloud_run_job == row.job.cloud_run_job)
        return row.job.work is None and any(
            each.job.work is not None and each.last and each.last.at > row.runs[0].at for each in others
        )
