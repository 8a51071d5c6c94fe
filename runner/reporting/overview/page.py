"""The overview as one HTML page."""

import statistics
from dataclasses import dataclass

from runner import phrases
from runner.logs.masking import Mask
from runner.phrases import ago
from runner.reporting.overview.document import RUNS_KEPT, JobRuns, Overview, seconds_of
from runner.reporting.pages import template

_MOST_RANKED = 10
_ADDED_UP = ("bytes_billed", "bytes_billed_is_bound", "saved_bytes", "saved_seconds")


@dataclass(frozen=True)
class Figures:
    """Of a job's recent runs."""

    usual_seconds: float | None
    longest_seconds: float
    bytes_billed: int
    bytes_billed_is_bound: bool
    saved_bytes: int
    saved_seconds: float

    @classmethod
    def of(cls, row: JobRuns) -> "Figures":
        successes = [run.seconds for run in row.runs if run.outcome == "succeeded" and run.seconds is not None]
        return cls(
            usual_seconds=statistics.median(successes) if successes else None,
            longest_seconds=max(run.seconds or 0 for run in row.runs),
            bytes_billed=sum(run.bytes_billed for run in row.runs),
            bytes_billed_is_bound=any(run.bytes_billed_is_bound for run in row.runs),
            saved_bytes=sum(run.saved_bytes for run in row.runs),
            saved_seconds=sum(run.saved_seconds for run in row.runs),
        )


def render(overview: Overview, store: str, now: float, mask: Mask) -> str:
    rows, earlier = overview.rows()
    figures = {row.job: Figures.of(row) for row in (*rows, *earlier)}
    tables = [(target, table) for target, each in overview.tables.items() for table in each.values()]
    rank_by = "bytes_billed" if any(table.bytes_billed for _, table in tables) else "seconds"
    ranked = sorted((pair for pair in tables if getattr(pair[1], rank_by)), key=lambda p: -getattr(p[1], rank_by))
    return template("overview/page.html").render(
        store=mask(store),
        now=now,
        ago=lambda time: ago(now - (seconds_of(time) if isinstance(time, str) else time)),
        edition=overview.edition,
        is_whole=overview.is_whole,
        docs=overview.docs,
        rows=rows,
        earlier=earlier,
        troubled=sum(row.is_troubled for row in rows),
        running=sum(len(row.running) for row in rows),
        figures=figures,
        runs=sum(len(row.runs) for row in overview.jobs.values()),
        total={name: sum(getattr(each, name) for each in figures.values()) for name in _ADDED_UP},
        runs_kept=RUNS_KEPT,
        has_targets=len(overview.tables) > 1,
        tables=sorted(tables, key=lambda pair: (not pair[1].has_failed, pair[1].built_at, pair[1].node)),
        rank_by=rank_by,
        ranked=ranked[:_MOST_RANKED],
        reports={run.run_id: run.report for row in overview.jobs.values() for run in row.runs if run.report},
        what_cost_counts=phrases.WHAT_IT_COUNTS,
    )
