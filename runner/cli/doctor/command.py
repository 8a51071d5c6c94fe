"""`dbt-runner doctor`: every problem in one pass."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from google.auth import exceptions as auth_exceptions
from google.auth.transport.requests import Request

from runner import settings
from runner.cli.console import Console
from runner.cli.doctor import Finding, check_bucket, check_folder, problem
from runner.cli.doctor.warehouse import WarehouseChecks
from runner.cli.inspection import Inspection
from runner.coordination.tickets import BOARD
from runner.coordination.trigger import Triggers
from runner.google import identity
from runner.logs import JsonLines, Log
from runner.outcome import Ending, Refused, RunError
from runner.phrases import count, size
from runner.run.services import Services
from runner.settings.options import OPTIONS, RawSettings
from runner.settings.triggers import TriggerSet
from runner.store.documents import Envelope, load
from runner.store.gcs import storage_credentials
from runner.store.location import Location

_LOGIN = ("gcloud", "auth", "application-default", "login")


def doctor(console: Console) -> None:
    execution, problems = console.execution, 0
    is_json = settings.wants_json(console.raw, execution)
    log = Log(JsonLines(sys.stdout, execution), execution, console.mask)
    for finding in dict.fromkeys(_examine(console)):
        problems += finding.is_problem
        text = f"{finding.check}: {finding.message}"
        if is_json:
            severity, fix = "ERROR" if finding.is_problem else "INFO", f" Fix: {finding.fix}" if finding.fix else ""
            log.emit(severity, "check", text + fix, check=finding.check, fix=finding.fix)
        else:
            fix = f"\n         fix: {finding.fix}" if finding.fix else ""
            console.say(f"{'PROBLEM' if finding.is_problem else 'ok':<8} {text}{fix}")
    verdict = f"Found {count(problems, 'problem')}."
    if is_json:
        log.emit("ERROR" if problems else "INFO", "doctor_finished", verdict, problems=problems)
    else:
        console.say(verdict)
    sys.exit(1 if problems else 0)


def _examine(console: Console) -> Iterator[Finding]:
    mistakes, usable = _sort_settings(console.raw)
    try:
        settings.load(usable, console.execution)
    except Refused as refusal:
        mistakes.append(str(refusal))
    yield from [problem("settings", mistake) for mistake in mistakes] or [Finding("settings", "All are valid.")]

    services, store = console.services, None
    with contextlib.suppress(Refused):
        store = settings.store_location(usable, console.execution)
    wanted: TriggerSet | None = usable.get("trigger")
    for trigger in wanted.locations if wanted else ():
        count_pending = functools.partial(_count_pending, trigger, services, store)
        yield from _check_place("trigger", trigger.split()[0], ("list", "get", "delete"), count_pending)
    for marker in usable.get("next_trigger", ()):
        look = functools.partial(_look_at_marker, marker, services)
        # To replace a marker that is still pending takes the right to delete it.
        yield from _check_place("next trigger", marker.split()[0], ("list", "create", "delete"), look)
    if store:
        read = functools.partial(_read_store, store, services)
        yield from _check_place("store", store, ("list", "get", "create", "delete"), read)
    # What is wrong with these settings has been listed above.
    with contextlib.suppress(Refused):
        yield from _check_project(usable, console)


def _sort_settings(raw: RawSettings) -> tuple[list[str], RawSettings]:
    """What is wrong with single settings, and the rest, so that one mistake does not hide the other checks."""
    mistakes, flags, env = [], dict(raw.flags), dict(raw.env)
    for variable, complaint in raw.unknown_variables().items():
        mistakes.append(complaint)
        del env[variable]
    for name, option in OPTIONS.items():
        try:
            raw.get(name)
        except Refused as refusal:
            mistakes.append(str(refusal))
            flags.pop(name, None)
            env = {key: value for key, value in env.items() if key not in option.variables}
    return mistakes, RawSettings(flags, env, raw.dbt_args)


def _check_identity(find_credentials: Callable[[], Any]) -> Finding:
    try:
        if not (credentials := find_credentials()).valid:
            credentials.refresh(Request())
    except RunError as error:
        return problem("identity", str(error), *_LOGIN)
    except auth_exceptions.GoogleAuthError as error:
        return problem("identity", f"The credentials do not work: {error}", *_LOGIN)
    return Finding("identity", f"Running as {identity.describe(credentials)}.")


def _check_place(
    check: str, folder: Location, verbs: Sequence[str], look: Callable[[], str | None]
) -> Iterator[Finding]:
    if folder.bucket:
        yield _check_identity(storage_credentials)
        try:
            access = check_bucket(check, folder.bucket, verbs, storage_credentials())
        except RunError:
            return  # There are no credentials, as has just been said.
    else:
        access = check_folder(check, Path(folder.path), must_exist=check != "store")
    yield access
    if access.is_problem:
        return
    try:
        if seen := look():
            yield Finding(check, seen)
    except Ending as trouble:
        yield problem(check, str(trouble))


def _count_pending(trigger: Location, services: Services, store: Location | None) -> str:
    return f"{len(Triggers(TriggerSet((trigger,)), services.store, store).pending())} pending at {trigger}."


def _look_at_marker(marker: Location, services: Services) -> str:
    services.next_trigger(marker).look()
    return f"No data is in the way of {marker}."


def _read_store(store: Location, services: Services) -> None:
    load(services.store(store), BOARD, Envelope)


def _check_project(raw: RawSettings, console: Console) -> Iterator[Finding]:
    inspection = Inspection("doctor", settings.load_for_project(raw), console)
    try:
        facts = inspection.run().survey
    except Ending as trouble:
        yield problem("project", str(trouble))
        return
    assert facts
    if facts.refusal:
        yield problem("plan", facts.refusal)
    else:
        yield Finding("plan", f"The project parses, and the plan has {count(facts.nodes, 'node')}.")
    if budget := raw.get("max_bytes_billed"):
        if facts.bigquery:
            yield Finding("budget", f"A run may bill {size(budget)}.")
        else:
            yield problem("budget", "Only BigQuery reports billed bytes. Unset DBT_RUNNER_MAX_BYTES_BILLED.")
    if raw.get("webhook"):
        yield Finding("webhook", "The address is well formed. Nothing was sent to it.")
    elif raw.get("alert_on_warnings"):
        yield problem("webhook", "DBT_RUNNER_ALERT_ON_WARNINGS has nowhere to send. Set DBT_RUNNER_WEBHOOK.")
    if not facts.bigquery:
        return
    checks = WarehouseChecks(facts.bigquery, console.services.clock)
    who = _check_identity(lambda: checks.api.credentials)
    yield who
    if not who.is_problem:
        yield checks.jobs()
        for project, dataset in facts.datasets:
            yield from checks.dataset(project, dataset)
        for source in facts.sources:
            yield from checks.source(source, facts.tables)
        yield from checks.stamps(facts, raw.get("audit_columns", ()))
