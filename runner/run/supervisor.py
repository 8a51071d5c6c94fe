"""The frame around a job: however it ends, release the lock, record the outcome and say so."""

import traceback
from collections.abc import Callable

import msgspec

from runner import __version__, settings
from runner.clock import Clock, Grace, Task, allowing
from runner.execution import Execution
from runner.logs import Log
from runner.outcome import Ending, Refused, RunError
from runner.project.pull_request import Findings
from runner.reporting.archive import Archive
from runner.reporting.record import RunRecord
from runner.reporting.status import RunStatus
from runner.run.job import run_job
from runner.run.services import Services
from runner.run.stages import Run
from runner.settings.options import RawSettings
from runner.settings.work import describe_work
from runner.store import Store

# Each step, under the warning to give if it fails.
FinalSteps = dict[str, Callable[[], None]]
Summarise = Callable[[Ending, RunStatus, Findings], None]


def supervise(
    raw: RawSettings,
    execution: Execution,
    services: Services,
    log: Log,
    force: bool = False,
    summarise: Summarise | None = None,
) -> Ending:
    log.info("run_started", f"dbt-runner {__version__}, run {execution.run_id}", version=__version__)
    # The store comes first, so that a refusal of any other setting can be recorded.
    store = _open_store(raw, execution, services)
    record = RunRecord(store, execution, log.mask, describe_work(raw, execution, log.mask))
    archive = Archive(store, execution.run_id, log.mask)
    steps: FinalSteps = {}
    extra = {}
    try:
        run = Run(settings.load(raw, execution), services, store, log, record, archive, force)
        steps["The lock was not released; it expires by itself."] = run.release
        steps["An unused worker was not ended."] = run.dismiss_worker
        ending = run_job(run)
    except Ending as raised:
        ending = raised
    except Exception as bug:
        ending, extra = RunError(f"dbt-runner itself failed: {bug!r}"), {"stack_trace": traceback.format_exc()}

    record.conclude(ending)
    if execution.task_index == 0:
        steps |= _ways_to_tell(ending, record, archive, raw, store, log)
    if summarise:
        steps["No summary was written."] = lambda: summarise(ending, record.status(), archive.findings)
    _do_together(steps, services.clock, log)
    announce(log, ending, **msgspec.to_builtins(record.summary()), **extra)
    return ending


def announce(log: Log, ending: Ending, /, **summary: object) -> None:
    severity = "INFO" if ending.exit_code == 0 else "WARNING" if ending.outcome == "stopped" else "ERROR"
    fields = {"counts": {}, "failed": [], **summary, "outcome": ending.outcome, "exit_code": ending.exit_code}
    own = {name: value for name, value in fields.items() if name not in ("message", "run_id")}
    log.emit(severity, "run_finished", str(ending), **own)


def _open_store(raw: RawSettings, execution: Execution, services: Services) -> Store:
    try:
        return services.store(settings.store_location(raw, execution))
    except Refused:
        # Loading the other settings says what is wrong.
        return services.store(None)


def _ways_to_tell(
    ending: Ending, record: RunRecord, archive: Archive, raw: RawSettings, store: Store, log: Log
) -> FinalSteps:
    def send_alert() -> None:
        from runner.reporting.alerts import alert

        alert(raw.get("webhook"), ending, record, raw, store, log.mask)

    def add_to_overview() -> None:
        from runner.reporting.overview.keeping import keep_overview

        keep_overview(store, record, log.mask)

    # An idle poll leaves nothing behind, unless a caller may come looking for its status.
    is_news = ending.outcome not in ("idle", "busy")
    is_awaited = record.is_published or record.execution.on_cloud_run or raw.text("run_key")
    wanted: list[tuple[object, str, Callable[[], None]]] = [
        (is_news or is_awaited, "The run's status was not saved.", lambda: record.publish().finish()),
        (is_news, "The run is missing from the history.", lambda: record.enter_in_history().finish()),
        (record.report_link, "The run's report or artifacts were not saved.", lambda: archive.finish(record)),
        (is_news and store.remembers, "The overview lacks this run until the next one ends.", add_to_overview),
        (is_news and raw.text("webhook"), "No alert was sent.", send_alert),
    ]
    return {warning: step for applies, warning, step in wanted if applies}


@allowing(Grace.FAREWELL)
def _do_together(steps: FinalSteps, clock: Clock, log: Log) -> None:
    """None of them may hold up another, or change the outcome."""
    for warning, task in [(warning, Task(clock, step)) for warning, step in steps.items()]:
        try:
            task.result()
        except Exception as trouble:
            log.warning("clean_up", f"{warning} {trouble}")
