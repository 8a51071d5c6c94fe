"""Tells the job's own run from an override: a start with other settings, which must not pass for the job's work."""

import contextlib
import json
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from runner.outcome import Refused
from runner.project import fingerprint
from runner.project.names import IMAGE_VARIABLES, PER_RUN_VARIABLES, PREPARED_FOLDER, SECRET_PREFIX
from runner.project.plan import Selection, Step
from runner.protocol import Override
from runner.settings.options import OPTIONS, WAYS_TO_SELECT, RawSettings, variables_of
from runner.settings.triggers import TriggerSet, overlaps
from runner.settings.values import FILTERS, boolean, dbt_vars, tidy

FULL_REFRESH = "full refresh"
_UNSET = object()
# Settings are compared by their meaning, and the platform sets the others.
_NOT_THE_PROJECTS = {name for option in OPTIONS.values() for name in option.variables} | PER_RUN_VARIABLES | {"HOME"}
_NOT_ON_RECORD = ("CLOUD_RUN_", SECRET_PREFIX)


def override_of(raw: RawSettings, selection: Selection | None = None) -> Override:
    """The job is what DBT_RUNNER_DEPLOYED records. Where that is silent, it is what the variables hold."""
    record, names = raw.get("deployed", {}), _changed_vars(raw)
    variables, places = _changed_variables(raw)

    def own(name: str, default: Any = None) -> Any:
        return (_own(raw, name) or raw).get(name, default)

    if record.keys() & {"defer", "target", "vars"}:
        job_defers = _defers_by_record(raw, _job(raw))
    else:
        job_defers = (RawSettings({}, raw.env) if _is_known(raw) else raw).defers
    differs = {
        "selection": selection and _is_known(raw) and _selects_otherwise(raw, _job(raw), selection),
        "target": own("target") != raw.get("target") or (_is_known(raw) and _has_other_profile(raw)),
        "vars": names,
        **{name: not _is_as_recorded(raw, name, tidy(value)) for name, value in places_of(raw).items()},
        **dict.fromkeys([*variables, *places], True),
        "trigger": _has_part_of_trigger(raw),
        "deferral": raw.defers != job_defers,
        FULL_REFRESH: own("full_refresh", False) != raw.get("full_refresh", False),
        # With more steps than the job has, a run still does all of the job's work.
        "steps": any(_lacking(own(name, ()), raw.get(name, ())) for name in ("before", "after")),
    }
    steps = _lacking(raw.get("before", ()), own("before", ())) if differs["steps"] else []
    return Override(
        settings=tuple(name for name in differs if differs[name]),
        vars=names,
        variables=tuple(variables),
        steps=tuple(steps),
        has_other_place=any(differs[name] for name in ("target", *places, *places_of(raw))),
        has_values=any(differs[name] for name in differs.keys() - {"selection", "trigger", FULL_REFRESH, "steps"}),
        jobs_selection=_selection_of(_job(raw), raw) if differs["selection"] else None,
    )


def _lacking(steps: Sequence[Step], others: Sequence[Step]) -> list[int]:
    """The places, from 1, of those that are not among the others, however their arguments are spelled."""
    # The job's own run may be idle, and should not have to import a YAML parser.
    if steps == others:
        return []
    meant, known = ([(replace(step, args=""), _text(dbt_vars(step.args))) for step in each] for each in (steps, others))
    return [place for place, step in enumerate(meant, 1) if step not in known]


def own_variables(raw: RawSettings) -> dict[str, str]:
    """Those that the job's record gives a value, other than for where its tables go."""
    recorded, places = json.loads(raw.get("deployed", {}).get("variables") or "{}"), places_of(raw)
    return {name: str(value) for name, value in recorded.items() if value and name not in places}


def places_of(raw: RawSettings) -> dict[str, str]:
    """The record's `env`: the variables that say where the job's tables go."""
    return {key.removeprefix("env."): value for key, value in raw.get("deployed", {}).items() if key.startswith("env.")}


def has_other_values(raw: RawSettings) -> bool:
    """Whether it differs from the job in more than its selection. It never fails, since it serves reports."""
    try:
        return bool(override_of(raw))
    except (Refused, OSError):
        return False


def _changed_variables(raw: RawSettings) -> tuple[list[str], list[str]]:
    """Of those that the project reads, and of those by which the profile places the tables."""
    # The record lists all that the job sets, with null for a value that it cannot know.
    if not (text := raw.get("deployed", {}).get("variables")):
        return [], []
    own = dict.fromkeys(raw.env, "") | json.loads(text)
    apart = places_of(raw).keys() | _NOT_THE_PROJECTS
    changed = {
        name
        for name, value in own.items()
        if value is not None and name not in apart and not name.startswith(_NOT_ON_RECORD)
        if not _is_as_recorded(raw, name, tidy(value if isinstance(value, str) else json.dumps(value)))
    }
    # The job's own run has no such variable, and is idle without reading the project.
    if not changed:
        return [], []
    project = raw.get("project_dir", Path.cwd())
    places = fingerprint.place_names(raw.profiles_dir(project))
    return sorted(changed & fingerprint.env_names(project)), sorted(changed & places)


def _is_as_recorded(raw: RawSettings, name: str, recorded: str) -> bool:
    """A blank says that the job does not set the variable. Its image may, unless the image says otherwise."""
    value = tidy(raw.env.get(name, ""))
    if recorded or not value:
        return value == recorded
    of_image = _of_image(raw)
    return of_image is None or of_image.get(name) == raw.env[name]


def _of_image(raw: RawSettings) -> dict[str, str] | None:
    """The variables that the run's image sets. None outside an image, which starts in its own project."""
    for project in (raw.get("project_dir", Path.cwd()), Path.cwd()):
        with contextlib.suppress(OSError):
            lines = os.fsdecode((project / PREPARED_FOLDER / IMAGE_VARIABLES).read_bytes()).split("\0")
            pairs = (line.partition("=") for line in lines)
            return {name: value for name, _, value in pairs}
    return None


def _is_known(raw: RawSettings) -> bool:
    """With no record and no selection in the variables, the container's arguments are the job's own."""
    return bool(raw.get("deployed")) or any(map(RawSettings({}, raw.env).text, WAYS_TO_SELECT))


def has_jobs_trigger(raw: RawSettings, trigger: TriggerSet) -> bool:
    """One of several is enough, since the job would wait for it in vain once it was consumed."""
    own: TriggerSet | None = _job(raw).get("trigger", trigger if raw.get("deployed") else None)
    return bool(own and any(overlaps(one, other) for one in own.locations for other in trigger.locations))


def _has_part_of_trigger(raw: RawSettings) -> bool:
    """It would serve some of the job's markers under another lock, and with other receipts."""
    trigger = raw.get("trigger")
    return bool(trigger and _job(raw).get("trigger", trigger) != trigger and has_jobs_trigger(raw, trigger))


def recorded_trigger(raw: RawSettings) -> TriggerSet | None:
    trigger: TriggerSet | None = RawSettings(raw.get("deployed", {}), {}).get("trigger")
    return trigger


def _job(raw: RawSettings) -> RawSettings:
    """What its record leaves blank, its image may set."""
    if not (record := raw.get("deployed")):
        return RawSettings({}, raw.env)
    given = {name: text for name, text in record.items() if tidy(text) not in ("", "{}")}
    if not RawSettings(record, {}).get("full_refresh"):
        given.pop("full_refresh", None)
    of_image = _of_image(raw) or {}
    for name in {"target", "vars"} - given.keys():
        if RawSettings({}, of_image).text(name) and not raw.text(name) and name in record:
            raise Refused(
                f"The image sets {OPTIONS[name].variable} and this run blanks it, so it cannot be told from the job's "
                f"own. Give it a value. If that is the job's, give it as `{name}` in DBT_RUNNER_DEPLOYED too."
            )
    kept = {name: value for name, value in of_image.items() if tidy(raw.env.get(name, ""))}
    return RawSettings(given, kept)


def _defers_by_record(raw: RawSettings, job: RawSettings) -> bool:
    return boolean(raw.get("deployed", {}).get("defer", "false")) or job.defers


def _own(raw: RawSettings, name: str) -> RawSettings | None:
    """Where the job's own value of a setting stands. None if it is simply the run's."""
    record, variables = raw.get("deployed", {}), RawSettings({}, raw.env)
    if name in record:
        return _job(raw)
    return variables if _is_known(raw) or variables.text(name) else None


def _changed_vars(raw: RawSettings) -> tuple[str, ...]:
    if (job := _own(raw, "vars")) is None:
        return ()
    # YAML reads some of JSON's numbers and escapes in its own way.
    with contextlib.suppress(ValueError):
        if _text(json.loads(job.text("vars") or "")) == _text(json.loads(raw.text("vars") or "")):
            return ()
    own, given = job.get("vars", {}), raw.get("vars", {})
    # As text, since YAML reads a date where JSON has a string, and Jinja prints the two alike.
    return tuple(
        name for name in sorted({*own, *given}) if _text(own.get(name, _UNSET)) != _text(given.get(name, _UNSET))
    )


def _text(value: object) -> object:
    if isinstance(value, dict):
        return {str(name): _text(each) for name, each in value.items()}
    if isinstance(value, list):
        return [_text(each) for each in value]
    # Jinja takes the texts "False" and "0" for true, and prints `true`, 1 and 1.0 each in its own way.
    return str(value), value is None or isinstance(value, int | float)


def _has_other_profile(raw: RawSettings) -> bool:
    variables, project = RawSettings({}, raw.env), raw.get("project_dir", Path.cwd())
    # Without a whole record, the flag may well be how the job itself finds its profile.
    both = (raw, variables) if "target" in raw.get("deployed", {}) else ()
    folders = {(each.get("project_dir", Path.cwd()), each.get("profiles_dir", project)) for each in both}
    has_other_folder = len(folders) > 1
    return has_other_folder or raw.dbt_value("--profile") != variables.dbt_value("--profile")


def _selection_of(job: RawSettings, raw: RawSettings) -> Selection:
    record = raw.get("deployed", {})
    # As in a run, deferring to a store turns the walk upstream off by default.
    walks = not (record and _defers_by_record(raw, job) and raw.defers and raw.stored_states())
    return replace(job.selection(walks), command=record.get("command", "build"))


def _selects_otherwise(raw: RawSettings, job: RawSettings, selection: Selection) -> bool:
    record, own = raw.get("deployed", {}), _selection_of(job, raw)
    own_filters = {name: _words(record.get(name, "")) or words for name, words in filters_of(job).items()}
    return (own.identity, own_filters) != (selection.identity, filters_of(raw))


def filters_of(raw: RawSettings) -> dict[str, set[str]]:
    """dbt's own flags and variables that narrow a selection."""
    return {
        name: _words(*_values_of(name, raw.dbt_args)) or _words(*(raw.env.get(each, "") for each in variables_of(name)))
        for name in FILTERS
    }


def _words(*texts: str) -> set[str]:
    return {word for text in texts for word in tidy(text).split()}


def _values_of(name: str, dbt_args: Sequence[str]) -> list[str]:
    """The words that follow one of dbt's flags, in the singular or the plural."""
    flag, values, is_inside = "--" + name.replace("_", "-").removesuffix("s"), [], False
    for word in dbt_args:
        if word.startswith("-"):
            typed, _, word = word.partition("=")
            is_inside = typed.removesuffix("s") == flag
        values += [word] if is_inside else []
    return values
