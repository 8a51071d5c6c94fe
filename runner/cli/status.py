"""`dbt-runner status`: reads the trigger and the store, and changes neither."""

from runner import settings
from runner.cli.console import say, side_log
from runner.cli.jobs import describe_jobs
from runner.coordination.lease import Holder
from runner.coordination.liveness import has_lapsed
from runner.coordination.lock import lease_name
from runner.coordination.tickets import BOARD, Board, holder_of
from runner.execution import Execution
from runner.migrate.stores import holder_of_store
from runner.outcome import Refused
from runner.phrases import count, duration
from runner.run.requests import Requests
from runner.run.services import Services
from runner.settings.options import RawSettings
from runner.settings.work import describe_work
from runner.state.attempts import Attempts
from runner.store import Store
from runner.store.documents import load

_MOST_LISTED = 10
_OF_ONE_JOB = ("project_dir", "trigger", "select", "selector", "nodes")


def status(raw: RawSettings) -> None:
    services, log, execution = Services(), side_log(raw), Execution.from_environment(raw.env)
    location = settings.store_location(raw, execution)
    if location is None:
        raise Refused(f"{raw.label('store')} keeps no status. Give the store that the job uses.")
    store = services.store(location)
    say(log.mask("\n".join([f"Store:    {location}", "", *describe_jobs(store, log.mask)])))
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
        f"This job: {describe_work(raw, execution, log.mask)}",
        f"Lock:     {holder}",
        *_describe_claims(store),
    ]
    advice = "Start it when you want: a job with no trigger builds whenever it is started."
    if checked.trigger:
        requests = Requests(checked, execution, services, store, log)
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
    say(log.mask("\n".join([*lines, f"Next:     {advice}"])))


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
