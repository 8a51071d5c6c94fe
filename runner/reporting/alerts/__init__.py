"""Tells a webhook when a job goes wrong, and when it comes right again."""

import contextlib
import functools
from dataclasses import replace
from urllib.parse import quote

import msgspec
import requests

from runner.clock import Clock, Task
from runner.google import identity
from runner.logs.masking import Mask
from runner.outcome import Ending, Refused, RunError
from runner.phrases import timestamp
from runner.project.plan import is_failure
from runner.records import digest
from runner.reporting.alerts.message import Alert, payload_for
from runner.reporting.record import RunRecord
from runner.settings import triggers
from runner.settings.job import has_other_values
from runner.settings.options import SELECTING, RawSettings
from runner.settings.work import command_of
from runner.store import Store
from runner.store.documents import OwnedDocument, TakenOver, load

_MOST_KEPT = 50
_POST_SECONDS = 4


def alert(url: str, ending: Ending, record: RunRecord, raw: RawSettings, store: Store, mask: Mask) -> None:
    execution, clock = record.execution, store.clock
    # One job may run several selections, and the success of one says nothing of another. A refusal is often
    # mended by changing the selection, so it counts for the job as a whole.
    command, trigger = [] if raw.command == "build" else [command_of(raw)], _trigger_of(raw)
    selection = [trigger, *(raw.text(name) or None for name in ("target", *SELECTING))]
    selection += ["one-off"] * has_other_values(raw)
    of_job, of_selection = digest([execution.job, *command]), digest([execution.job, selection, *command])
    nodes = [node for node, result in record.nodes.items() if is_failure(result)]
    if ending.outcome == "succeeded":
        sent = [SentAlerts(store, key, execution.token) for key in (of_selection, of_job)]
        claimed = [each for each in sent if each.claim_recovery()]
        if raw.get("alert_on_warnings"):
            nodes = [n for n, result in record.nodes.items() if result["status"] == "warn" and record.plan]
        event = "recovered" if claimed else "warnings" if nodes else None
    else:
        is_refusal = isinstance(ending, Refused)
        # A new trigger is new work that was not done. With no trigger, each execution only meets the trouble again.
        work = record.request if trigger else None
        trouble = digest([ending.outcome, str(ending) if is_refusal else work, sorted(nodes)])
        sent = [SentAlerts(store, of_job if is_refusal else of_selection, execution.token)]
        claimed = [each for each in sent if each.claim_trouble(trouble)]
        event = ending.outcome if claimed else None
    if not event:
        return

    first = record.nodes[nodes[0]] if nodes else None
    told = Alert(
        event=event,
        job=execution.job or mask(raw.text("select") or raw.text("selector") or "dbt build"),
        run_id=execution.run_id,
        outcome=ending.outcome,
        message=mask(str(ending)),
        nodes=mask(nodes),
        first_error=f"{first.get('file', '')}: {first.get('message', first['status'])}" if first else None,
        logs=_logs_link(record, raw, clock),
        # A link with a part masked would lead nowhere.
        report=None if mask.occurs_in(store.uri().encode(errors="surrogateescape")) else record.report_link,
    )
    try:
        _post(url, payload_for(url, told), clock)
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
        project = project or Task(clock, identity.default_identity).result(0.5).project
    query = quote(f'jsonPayload.run_id="{record.execution.run_id}"', safe="")
    period = f"startTime={timestamp(record.started_at - 60)};endTime={timestamp(clock.wall() + 60)}"
    link = f"https://console.cloud.google.com/logs/query;query={query};{period}"
    return link + (f"?project={quote(project)}" if project else "")


class Told(msgspec.Struct):
    told: list[str]


class SentAlerts:
    """So that one trouble is told once, and its end too. If the store cannot say, it is told again, not never."""

    def __init__(self, store: Store, key: str, owner: str) -> None:
        self._told: list[str] = []
        self._document: OwnedDocument | None = None
        # Storage may be the very trouble, and the alert must still go out in time.
        hasty, name = replace(store, patience=0, timeout=1.2), f"alerts/{key}.json"
        with contextlib.suppress(Ending):
            found = load(hasty, name, Told)
            self._told = found.body.told if found.body else []
            self._document = OwnedDocument(hasty, name, owner, found.generation)

    def claim_trouble(self, trouble: str) -> bool:
        return trouble not in self._told and self._replace([*self._told, trouble][-_MOST_KEPT:])

    def claim_recovery(self) -> bool:
        return bool(self._told) and self._replace([])

    def give_back(self) -> None:
        """The alert was not delivered, so the next run should send it."""
        self._replace(self._told)

    def _replace(self, told: list[str]) -> bool:
        try:
            if self._document:
                self._document.save(Told(told))
        except TakenOver:
            return False  # Another execution is sending it.
        except Ending:
            pass
        return True


def _post(url: str, payload: object, clock: Clock) -> None:
    """Within a few seconds or not at all."""
    deadline = clock.now() + _POST_SECONDS
    while True:
        left, delay = deadline - clock.now(), 1.0
        # A redirect would carry the alert somewhere that the user did not name.
        send = functools.partial(requests.post, url, json=payload, timeout=left, allow_redirects=False)
        try:
            response = Task(clock, send).result(left)
        except (TimeoutError, requests.RequestException) as error:
            # Its text would show the address, which is the secret. The alert may have arrived, so no retry.
            raise RunError(f"The webhook could not be reached ({type(error).__name__}).") from None
        if response.status_code < 300:
            return
        if (asked := response.headers.get("Retry-After", "")).isdecimal():
            delay = max(delay, int(asked))
        is_passing = response.status_code == 429 or response.status_code >= 500
        if not is_passing or clock.now() + delay + 0.5 > deadline:
            raise RunError(f"The webhook answered {response.status_code}.")
        clock.pause(delay)
