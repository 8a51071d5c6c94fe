"""The part of `dbt-runner status` that covers every job of a store, and needs no dbt project."""

from runner.cli.console import columns
from runner.coordination.lease import Holder
from runner.coordination.liveness import live_holders
from runner.coordination.lock import WAITING
from runner.coordination.tickets import LEASES
from runner.logs.masking import Mask
from runner.phrases import ago, count, some
from runner.reporting.overview.document import JobRuns, Overview, PastRun, seconds_of
from runner.reporting.overview.keeping import Reader
from runner.store import Store


def describe_jobs(store: Store, mask: Mask) -> list[str]:
    overview = Reader(store, mask, wants_tables=False).read_whole()
    now, rows = store.clock.wall(), overview.rows
    # A superseded row stays for as long as it may hold its job's last success.
    proven = {row.job.cloud_run_job for row in rows if row.last_success}
    listed = [*rows, *(row for row in overview.superseded if row.job.cloud_run_job not in proven)]

    def when(run: PastRun) -> str:
        return ago(now - seconds_of(run.at))

    def cells(row: JobRuns) -> list[str]:
        success = when(row.last_success) if row.last_success else f"none in {count(len(row.runs), 'run')}"
        last = row.last
        outcome = f"{last.outcome} {when(last)}" if last else "none yet"
        outcome += f", {count(last.warnings, 'warning')}" if last and last.warnings else ""
        return [str(row.job), outcome, success, last.run_id if last else ""]

    if rows:
        lines = columns([["JOB", "LAST OUTCOME", "LAST SUCCESS", "LAST RUN"], *map(cells, listed)])
    else:
        lines = [f"No runs are recorded in {store.uri()}."]
    notes = [
        f"Trouble:  {row.job}: {' '.join((last.message or f'Run {last.run_id} recorded no outcome.').split())}"
        for row in rows
        if row.is_troubled and (last := row.last)
    ]
    return [*lines, "", *notes, *_describe_activity(store, overview)]


def _describe_activity(store: Store, overview: Overview) -> list[str]:
    jobs = {run.run_id: str(row.job) for row in overview.jobs.values() for run in row.runs}

    def describe(holder: Holder) -> str:
        job = jobs.get(holder.run_id, holder.job)
        since = ago(store.clock.wall() - seconds_of(holder.acquired_at))
        return f"run {holder.run_id}{f' of {job}' if job else ''}, since {since}"

    lines = []
    for holder in live_holders(store, LEASES):
        awaited = [f"{what} (run {run} has it)" for what, run in holder.awaiting.values()]
        lines.append(f"Running:  {describe(holder)}" + (f"; it waits for {some(awaited, 3)}" if awaited else ""))
    lines += [f"Waiting:  {describe(holder)}, for its job's lock" for holder in live_holders(store, WAITING)]
    return lines or ["Running:  nothing"]
