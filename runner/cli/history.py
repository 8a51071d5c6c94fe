"""`dbt-runner history` and `dbt-runner report`: past runs, from the store alone."""

import json
from pathlib import Path

import click
import msgspec

from runner.cli.console import Console, columns
from runner.outcome import Refused, RunError
from runner.phrases import at_most, count, dollars, duration, size, some, suggest
from runner.project.plan import Plan, display_name
from runner.reporting.history import HistoryEntry, job_key_in, latest_runs, listing, names_by_job, read_entries
from runner.reporting.overview.document import KILLED
from runner.reporting.overview.keeping import Reader, outcome_of
from runner.reporting.pages import render_overview, render_report
from runner.reporting.status import PLAN, REPORT, STATUS, RunStatus, run_file
from runner.reporting.trends import Trends
from runner.settings.values import tidy
from runner.store import Store
from runner.store.documents import FORMAT, load


def history(console: Console, limit: int, as_json: bool, job: str | None) -> None:
    store, mask = console.store(), console.mask
    runs = latest_runs(store, limit) if job is None else _runs_of(store, mask(tidy(job)), limit)
    if as_json:
        listed = [{"format": FORMAT, **msgspec.to_builtins(run)} for run in runs]
        for fields, run in zip(listed, runs, strict=True):
            for private in ("lease", "written_at"):
                fields.pop(private, None)
            fields |= {"killed": True} if outcome_of(run, store) == KILLED else {}
        click.echo(json.dumps(mask(listed), indent=1))
    elif runs:
        heads = ["STARTED (UTC)", "JOB", "RUN", "OUTCOME", "DURATION", "NODES", "BILLED", "SAVED", "FAILED"]
        console.say(*columns([heads, *(_row(run, outcome_of(run, store)) for run in runs)]))
    else:
        console.say(f"No runs are recorded in {store.uri()}.")


def _runs_of(store: Store, typed: str, limit: int) -> list[HistoryEntry]:
    """A Cloud Run job's name gives all of its selections."""
    groups = names_by_job(listing(store))
    # A few of each, in case the newest is damaged.
    samples = read_entries(store, (name for names in groups.values() for name in names[:2]))
    jobs = {job_key_in(name): entry.of_job for name, entry in samples.items()}
    if not jobs:
        return []
    wanted = " ".join(typed.split())
    # Case counts only where it tells two jobs apart.
    keys = [key for key, job in jobs.items() if wanted in job.spellings] or [
        key for key, job in jobs.items() if wanted.casefold() in map(str.casefold, job.spellings)
    ]
    if not keys:
        known = sorted({job.name for job in jobs.values()})
        hint = suggest(wanted, {name for job in jobs.values() for name in job.spellings}, most=1)
        raise Refused(f"No job {typed!r} has runs in {store.uri()}.{hint or f' Its jobs are: {some(known, 10)}.'}")
    return list(read_entries(store, sorted(name for key in keys for name in groups[key])[:limit]).values())


def _row(run: HistoryEntry, outcome: str) -> list[str]:
    failed = [display_name(node) for node in run.failed]
    billed = f"{at_most(run.bytes_billed_is_bound)}{size(run.bytes_billed)} ({dollars(run.bytes_billed)})"
    return [
        run.started_at[:19].replace("T", " "),
        str(run.of_job) if run.work else run.job or "",
        run.run_id,
        f"{outcome}, {count(warnings, 'warning')}" if (warnings := run.counts.get("warn")) else outcome,
        "" if run.seconds is None else duration(run.seconds),
        f"{sum(run.counts.values()):,}" + (f" ({run.reused:,} reused)" if run.reused else ""),
        billed if run.bytes_billed else "",
        run.savings,
        ", ".join(failed[:2]) + (f" +{len(failed) - 2}" if len(failed) > 2 else ""),
    ]


def report(console: Console, run_id: str | None, output: Path) -> None:
    store = console.store()
    # Cloud Run's API gives an execution's name as a path.
    run_id = run_id.strip().rpartition("/")[2] if run_id else next((run.run_id for run in latest_runs(store, 1)), None)
    if not run_id:
        raise Refused(f"No runs are recorded in {store.uri()}. Set DBT_RUNNER_STORE to the job's store.")
    if not (status := load(store, run_file(run_id, STATUS), RunStatus).body):
        hint = suggest(run_id, [run.run_id for run in latest_runs(store, 50)]) or " See `dbt-runner history`."
        raise Refused(f"There is no run {run_id!r} in {store.uri()}.{hint}")
    # The saved page compares with the runs before it. One from an earlier try of the task is out of date.
    page = store.read(run_file(run_id, REPORT)) if status.report and status.seconds is not None else None
    _write(output, page.data if page else _render_now(store, status))
    console.say(f"Wrote the report of run {run_id} ({status.outcome}) to {output}")


def overview(console: Console, output: Path) -> None:
    store, mask = console.store(), console.mask
    found = Reader(store, mask).read_whole()
    if not found.jobs:
        raise Refused(f"No runs are recorded in {store.uri()}. Set DBT_RUNNER_STORE to the job's store.")
    _write(output, render_overview(found, store.uri(), store.clock.wall(), mask).encode(errors="replace"))
    console.say(f"Wrote the overview of {count(len(found.rows), 'job')} to {output}")


def _write(output: Path, page: bytes) -> None:
    try:
        output.write_bytes(page)
    except OSError as error:
        raise RunError(f"Could not write --output {output}: {error.strerror}.") from None


def _render_now(store: Store, status: RunStatus) -> bytes:
    plan = load(store, run_file(status.run_id, PLAN), Plan).body or Plan([])
    return render_report(status, plan.parents, Trends(store, status).usual()).encode(errors="replace")
