"""The checked settings of one run."""

import contextlib
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from runner.execution import Execution
from runner.outcome import Refused
from runner.project.names import TRIGGERS_VARIABLE
from runner.project.plan import STEP_COMMANDS, Selection, Step
from runner.project.pull_request import PullRequest
from runner.protocol import Override, Reuse
from runner.settings.job import FULL_REFRESH, has_jobs_trigger, override_of, own_variables, places_of, recorded_trigger
from runner.settings.options import OPTIONS, RawSettings, variables_of
from runner.settings.steps import step_alone
from runner.settings.triggers import DEFAULT_STORE, TriggerSet, is_in_store, matches
from runner.settings.values import NO, tidy
from runner.store.location import Location


@dataclass(frozen=True)
class Settings:
    project_dir: Path
    profiles_dir: Path
    selection: Selection = field(default_factory=Selection)
    vars: Mapping[str, Any] = field(default_factory=dict)
    target: str | None = None
    full_refresh: bool = False
    dbt_args: tuple[str, ...] = ()
    before: tuple[Step, ...] = ()
    after: tuple[Step, ...] = ()
    trigger: TriggerSet | None = None
    override: Override = field(default_factory=Override)
    # The job's recorded variables: those that say where its tables go, and the others.
    places: Mapping[str, str] = field(default_factory=dict)
    own_variables: Mapping[str, str] = field(default_factory=dict, repr=False)
    # The trigger in DBT_RUNNER_DEPLOYED, which the run may have blanked or replaced.
    recorded_trigger: TriggerSet | None = None
    # The job's trigger, which an override must not serve.
    trigger_left_alone: TriggerSet | None = None
    # Those of a full refresh by hand while that trigger is pending. The job would add its rows a second time.
    with_trigger: "Settings | None" = None
    next_triggers: tuple[Location, ...] = ()
    # Likewise, the markers that only the job's own run writes.
    next_left_alone: tuple[Location, ...] = ()
    wait: float = 0
    store: Location | None = None
    run_key: str | None = None
    reuse: Reuse = "upstream"
    audit_columns: tuple[str, ...] = ()
    pull_request: PullRequest | None = None
    production_store: Location | None = None
    # By dbt's flag, such as --state: the stores that stand in place of a folder.
    stored_states: Mapping[str, Location] = field(default_factory=dict)
    defers: bool = False
    max_attempts: int = 3
    lock_ttl: float = 60
    lock_wait: float = 3600
    max_bytes_billed: int | None = None
    env: Mapping[str, str] = field(default_factory=dict, repr=False)


def load_for_project(raw: RawSettings) -> Settings:
    """The settings of a command that uses neither the trigger nor the store."""
    if complaints := raw.unknown_variables():
        raise Refused(" ".join(complaints.values()))
    project_dir = _project_dir(raw)
    return Settings(
        project_dir=project_dir,
        profiles_dir=raw.profiles_dir(project_dir),
        **_what_to_run(raw),
        **_given(raw, "vars", "target", "full_refresh"),
        env=raw.env,
        stored_states=raw.stored_states(),
        defers=raw.defers,
        pull_request=raw.pull_request,
        production_store=raw.get("production_store") if raw.pull_request else None,
    )


def load_for_plan(raw: RawSettings, execution: Execution) -> Settings:
    """A plan reads the store only for `state:` terms, and does without one."""
    try:
        store = store_location(raw, execution)
    except Refused:
        if raw.text("store"):
            raise
        store = None
    return replace(load_for_project(raw), store=store)


def load(raw: RawSettings, execution: Execution) -> Settings:
    settings = load_for_project(raw)
    limits = _given(raw, "wait", "max_attempts", "lock_ttl", "lock_wait", "max_bytes_billed")
    settings = replace(settings, **_given(raw, "trigger", "run_key", "reuse", "audit_columns"), **limits)
    # Alerts read these for themselves, to be able to tell of a refusal. A mistake in them is one all the same.
    raw.get("webhook")
    raw.get("alert_on_warnings")
    if raw.env.get(TRIGGERS_VARIABLE, "").strip() not in ("", "[]"):
        raise Refused(f"{TRIGGERS_VARIABLE} is the runner's to set. To load some files again, upload their triggers.")
    override, markers = override_of(raw, settings.selection), raw.get("next_trigger", ())
    settings = replace(settings, override=override, next_triggers=markers, store=store_location(raw, execution))
    settings = replace(settings, places=places_of(raw), own_variables=own_variables(raw))
    settings = replace(settings, recorded_trigger=recorded_trigger(raw))
    _check_next_triggers(raw, settings)
    as_job = replace(settings, override=Override())
    if settings.next_triggers and _must_leave(raw, settings.override, "next_trigger"):
        settings = replace(settings, next_triggers=(), next_left_alone=settings.next_triggers)
    if settings.trigger and _must_leave(raw, settings.override, "trigger") and has_jobs_trigger(raw, settings.trigger):
        settings = replace(settings, trigger=None, trigger_left_alone=settings.trigger)
        if settings.full_refresh and override.settings == (FULL_REFRESH,):
            with contextlib.suppress(Refused):
                return replace(settings, with_trigger=_with_checked_triggers(raw, as_job))
    return _with_checked_triggers(raw, settings)


def _with_checked_triggers(raw: RawSettings, settings: Settings) -> Settings:
    for trigger in settings.trigger.locations if settings.trigger else ():
        _check_trigger(raw, settings, trigger)
    return settings


def log_format(raw: RawSettings, execution: Execution) -> str:
    return str(raw.get("log_format", "json" if execution.on_cloud_run else "text"))


def wants_json(raw: RawSettings, execution: Execution) -> bool:
    """For output that must be given even when the log format is the setting that is wrong."""
    return (raw.text("log_format") or "json" * execution.on_cloud_run).lower() == "json"


def store_location(raw: RawSettings, execution: Execution) -> Location | None:
    if raw.text("store"):
        chosen: Location | None = raw.get("store")
        return chosen
    trigger: TriggerSet | None = raw.get("trigger")
    buckets = {each.bucket for each in trigger.locations} if trigger else set()
    if len(buckets) > 1:
        raise Refused(
            f"{raw.label('trigger')} is not all in one bucket, so the store has no default. "
            "Set DBT_RUNNER_STORE to gs://BUCKET/FOLDER."
        )
    if any(buckets):
        return Location(buckets.pop(), DEFAULT_STORE)
    if execution.on_cloud_run:
        raise Refused(
            "DBT_RUNNER_STORE is not set, and on Cloud Run a local folder would not keep two executions apart. "
            "Set it to gs://BUCKET/FOLDER, or to none for a job with no trigger, lock or resume."
        )
    return Location(None, (_project_dir(raw) / ".dbt-runner").as_posix()).as_folder()


def _given(raw: RawSettings, *names: str) -> dict[str, Any]:
    """Those that are set. The others keep the defaults of `Settings`."""
    return {name: value for name in names if (value := raw.get(name)) is not None}


def _project_dir(raw: RawSettings) -> Path:
    chosen = raw.get("project_dir")
    candidates: list[Path] = [chosen] if chosen else [Path.cwd(), *Path.cwd().parents]
    for folder in candidates:
        if (folder / "dbt_project.yml").is_file():
            return folder
    place = raw.label("project_dir") if chosen else f"The current folder, {Path.cwd()},"
    raise Refused(f"{place} has no dbt_project.yml. Set DBT_PROJECT_DIR to your dbt project's folder.")


def _what_to_run(raw: RawSettings) -> dict[str, Any]:
    dbt_args, alone = raw.dbt_args, list[Step]()
    if command := next((name for name in STEP_COMMANDS if name == raw.command), None):
        # As in dbt, only its own flags select. The job's variables are about its models.
        flags = [f"--{name}={raw.flags[name]}" for name in ("select", "exclude", "selector") if name in raw.flags]
        step, dbt_args = step_alone(command, [*dbt_args, *flags])
        selection, alone = replace(step.selection, command=step.name), [step]
    else:
        selection = replace(_selection(raw), command=raw.command)
        selection = selection if raw.command == "build" else replace(selection, upstream=False)
    # The steps in a job's variables go with the job's own command.
    record = raw.get("deployed")
    own = raw if not record or record.get("command", "build") == selection.command else RawSettings(raw.flags, {})
    before, after = own.get("before", ()), own.get("after", ())
    return {"selection": selection, "dbt_args": dbt_args, "before": (*before, *alone), "after": after}


def _selection(raw: RawSettings) -> Selection:
    ways = [name for name in ("select", "selector", "nodes") if raw.text(name)]
    if ways == ["nodes"] and raw.text("exclude"):
        ways.append("exclude")
    if len(ways) > 1:
        first, second = (raw.label(name) for name in ways[:2])
        raise Refused(f"{first} and {second} both say what to build. Keep one, and unset or blank the other.")
    if not ways and raw.text("select") == "":
        raise Refused(
            f"{raw.source('select')} is blank, which an empty template often causes. "
            "Name what to build, or use 'fqn:*' for everything."
        )
    # Whoever defers to production wants its ancestors read from there.
    return raw.selection(upstream=not (raw.defers and raw.stored_states()))


def _must_leave(raw: RawSettings, override: Override, at_stake: str) -> bool:
    """`at_stake` is a setting that only the job's own run may act on."""
    if raw.command == "build" or raw.text("deployed"):
        return bool(override)
    if at_stake in raw.flags:
        return False
    verb, flag = "consume" if at_stake == "trigger" else "write", OPTIONS[at_stake].flag
    raise Refused(
        f"{raw.label(at_stake)} is set, and `{raw.command}` would {verb} it without a whole build. If this is "
        f"the job's own command, give the trigger as {flag} among its arguments. If not, blank the variable."
    )


def _check_next_triggers(raw: RawSettings, settings: Settings) -> None:
    label, own = raw.label("next_trigger"), settings.trigger.locations if settings.trigger else ()
    for marker in map(str, settings.next_triggers):
        if is_in_store(marker, settings.store):
            raise Refused(f"{label} lies inside a store, where no job looks for triggers. Give it its own folder.")
        if trigger := next((each for each in own if matches(each, marker, settings.store)), None):
            raise Refused(
                f"{label} matches the job's own trigger, {trigger}, so the job would start itself for ever. "
                "Name the trigger of the job that is to follow."
            )


def _check_trigger(raw: RawSettings, settings: Settings, trigger: Location) -> None:
    label = raw.label("trigger")
    if settings.store is None:
        raise Refused(f"{raw.label('store')} leaves no lock to protect {label}. Give a store, or no trigger.")
    if str(trigger).startswith(str(settings.store)):
        raise Refused(f"{label} lies inside the store, {settings.store}. Give each its own folder.")
    if trigger.path.endswith("/") and f"{settings.project_dir.as_posix()}/".startswith(str(trigger)):
        raise Refused(f"{label} holds the dbt project, and triggers are deleted. Give them their own folder.")
    for flag in ("--empty", "--sample"):
        causes = [name for name in variables_of(flag) if tidy(raw.env.get(name, "")).lower() not in ("", *NO)]
        causes += [flag] if raw.has_dbt_flag(flag) else []
        if causes:
            raise Refused(f"{causes[0]} builds no real data, so it must not consume {label}. Drop one of them.")
