"""`dbt-runner status`: reads the trigger and the store, and changes neither."""

from runner import settings
from runner.cli.console import Console, columns
from runner.coordination.lease import Holder
from runner.coordination.liveness import has_lapsed, live_holders
from runner.coordination.lock import WAITING, lease_name
from runner.coordination.tickets import BOARD, LEASES, Board, holder_of
from runner.logs.masking import Mask
from runner.migrate.stores import holder_of_store
from runner.outcome import Refused
from runner.phrases import ago, count, duration, some
from runner.reporting.overview.document import JobRuns, Overview, PastRun, seconds_of
from runner.reporting.overview.keeping import Reader
from runner.run.requests import Requests
from runner.settings.work import describe_work
from runner.state.attempts import Attempts
from runner.store import Store
from runner.store.documents import load

_MOST_LISTED = 10
_OF_ONE_JOB = ("project_dir", "trigger", "select", "selector", "nodes")


def status(console: Console) -> None:
    raw, execution, store = console.raw, console.execution, console.store()
    console.say(f"Store:    {store.uri()}", "", *_describe_jobs(store, console.mask))
    try:
        checked = settings.load(raw, execution)
    except Refused:
        if raw.unknown_variables() or any(raw.text(name) for name in _OF_ONE_JOB):
            raise
        # There is only a store, so there is no one job to say more about.
        return
    holder, is_locked = _describe_lock(store, lease_name(checked))
    lines = [
        "",
        f"This job: {describe_work(raw, execution, console.mask)}",
        f"Lock:     {holder}",
        *_describe_claims(store),
    ]
    advice = "Start it when you want: a job with no trigger builds whenever it is started."
    if checked.trigger:
        requests = Requests(checked, execution, console.services, store, console.log)
        pending = requests.triggers.pending()
        lines.append(f"Triggers: {len(pending):,} pending at {checked.trigger}")
        lines += [f"            {uri}" for uri in requests.triggers.uris(pending[:_MOST_LISTED])]
        served = set(requests.already_served(pending)[1])
        unserved = [entry for entry in pending if entry not in served]
        if unserved and (missing := requests.awaited(unserved)):
            lines += [f"Missing:  {trigger}" for trigger in missing]
            advice = "Nothing to do until all of its triggers are there."
        elif unserved:
            attempts, advice = _describe_attempts(requests.attempts_at(requests.serving(unserved)), checked)
            lines += attempts
        elif pending:
            advice = "These are already served. The next execution only deletes them."
        else:
            advice = "Nothing to do until a trigger arrives."
    if is_locked:
        advice = "Wait for the holder to finish. If it has died, the next execution takes over by itself."
    console.say(*lines, f"Next:     {advice}")


def _describe_jobs(store: Store, mask: Mask) -> list[str]:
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


def _describe_lock(store: Store, name: str) -> tuple[str, bool]:
    found = load(store, name, Holder)
    holder = holder_of_store(store) or found.body
    if not holder:
        return "damaged; the next execution replaces it" if found.damaged else "free", False
    if holder.released:
        return "free; the next build first cancels BigQuery jobs left running" if holder.jobs else "free", False
    if has_lapsed(holder, store.clock.wall()):
        return f"left by {_run(holder)}, which has stopped renewing it; the next execution takes over", False
    return f"held by {_run(holder)} since {holder.acquired_at} (lasts {duration(holder.ttl)} unless renewed)", True


def _describe_claims(store: Store) -> list[str]:
    board, lines = load(store, BOARD, Board).body, []
    for ticket in board.tickets if board else ():
        if (holder := holder_of(store, ticket)) and (claims := holder.claims):
            if has_lapsed(holder, store.clock.wall()):
                lines.append(f"Claims:   {_run(holder)} has ended; the next build clears what it left")
                continue
            left = (
                f"{count(len({*claims.writes, *claims.inserts}), 'table')} to write and {len(claims.reads):,} to read"
            )
            lines.append(f"Claims:   {_run(holder)} has {'the whole warehouse' if claims.is_exclusive else left}")
            lines += [f"            it waits for {what}, which run {run} has" for what, run in holder.awaiting.values()]
    return lines


def _run(holder: Holder) -> str:
    return f"run {holder.run_id} of job {holder.job}" if holder.job else f"run {holder.run_id}"


def _describe_attempts(attempts: Attempts, checked: settings.Settings) -> tuple[list[str], str]:
    if attempts.why_afresh:
        return ["Attempts: none"], f"Start the job: the next execution starts afresh, since {attempts.why_afresh}."
    lines = [f"Attempts: {len(attempts.state.counted)} of {checked.max_attempts} used"]
    lines += [f"Last:     {attempts.state.last_failure}"] if attempts.state.last_failure else []
    if attempts.are_used_up(checked.max_attempts):
        return lines, f"The trigger is held. {attempts.ways_out_of_hold}"
    return lines, "Start the job: the next execution resumes."
