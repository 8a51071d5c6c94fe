"""Tells a webhook when a job goes wrong, and when it comes right again."""

import contextlib
from urllib.parse import quote

from runner.clock import Clock, Task
from runner.google import identity
from runner.logs.masking import Mask
from runner.outcome import Ending, Outcome, Refused, RunError
from runner.phrases import timestamp
from runner.project.plan import is_failure
from runner.records import digest
from runner.reporting.alerts.memory import AlertMemory
from runner.reporting.alerts.message import Alert, payload_for
from runner.reporting.alerts.webhook import post
from runner.reporting.record import RunRecord
from runner.settings import triggers
from runner.settings.job import has_other_values
from runner.settings.options import RawSettings
from runner.settings.work import command_of
from runner.store import Store


def alert(url: str, ending: Ending, record: RunRecord, raw: RawSettings, store: Store, mask: Mask) -> None:
    execution, clock = record.execution, store.clock
    command = [] if raw.command == "build" else [command_of(raw)]

    def memory(*scope: object) -> AlertMemory:
        return AlertMemory(store, digest([execution.job, *scope, *command]), execution.token)

    # One job may run several selections, and the success of one says nothing of another. A refusal is often
    # mended by changing the selection, so it is remembered for the job as a whole.
    trigger = _trigger_of(raw)
    selection = [trigger, *(raw.text(name) or None for name in ("target", "select", "exclude", "selector", "nodes"))]
    selection += ["one-off"] * has_other_values(raw)
    nodes = [node for node, result in record.nodes.items() if is_failure(result)]
    if ending.outcome == Outcome.SUCCEEDED:
        claimed = [each for each in (memory(selection), memory()) if each.claim_recovery()]
        if raw.get("alert_on_warnings"):
            nodes = [n for n, result in record.nodes.items() if result["status"] == "warn" and record.plan]
        event = "recovered" if claimed else "warnings" if nodes else None
    else:
        is_refusal = isinstance(ending, Refused)
        # A new trigger is new work that was not done. With no trigger, each execution only meets the trouble again.
        work = record.request if trigger else None
        trouble = digest([ending.outcome, str(ending) if is_refusal else work, sorted(nodes)])
        claimed = [each for each in [memory() if is_refusal else memory(selection)] if each.claim_trouble(trouble)]
        event = ending.outcome.value if claimed else None
    if not event:
        return

    first = record.nodes[nodes[0]] if nodes else None
    told = Alert(
        event=event,
        job=execution.job or mask(raw.text("select") or raw.text("selector") or "dbt build"),
        run_id=execution.run_id,
        outcome=ending.outcome.value,
        message=mask(str(ending)),
        nodes=mask(nodes),
        first_error=f"{first.get('file', '')}: {first.get('message', first['status'])}" if first else None,
        logs=_logs_link(record, raw, clock),
        # A link with a part masked would lead nowhere.
        report=None if mask.occurs_in(store.uri().encode(errors="surrogateescape")) else record.report_link,
    )
    try:
        post(url, payload_for(url, told), clock)
    except Ending:
        for each in claimed:
            each.give_back()
        raise


def _trigger_of(raw: RawSettings) -> str | None:
    """The same for a list in any order, and for a list of one as for that one."""
    text = raw.text("trigger") or ""
    with contextlib.suppress(ValueError):
        text = "\n".join(triggers.texts(text))
    return text or None


def _logs_link(record: RunRecord, raw: RawSettings, clock: Clock) -> str | None:
    if not record.execution.on_cloud_run and (raw.text("log_format") or "").lower() != "cloud":
        return None
    project = raw.env.get("GOOGLE_CLOUD_PROJECT")
    with contextlib.suppress(RunError, TimeoutError):
        project = project or Task(clock, identity.default_identity).result(0.5)[1]
    query = quote(f'jsonPayload.run_id="{record.execution.run_id}"', safe="")
    period = f"startTime={timestamp(record.started_at - 60)};endTime={timestamp(clock.wall() + 60)}"
    link = f"https://console.cloud.google.com/logs/query;query={query};{period}"
    return link + (f"?project={quote(project)}" if project else "")
