"""From a task's arguments to the variables of one execution."""

import hashlib
import json
import re
from collections.abc import Collection, Mapping, Sequence
from datetime import timedelta
from itertools import takewhile
from typing import Any

import yaml  # type: ignore[import-untyped]

from .versions import AirflowFailException

VARIABLES = {
    "select": "DBT_SELECT",
    "exclude": "DBT_EXCLUDE",
    "selector": "DBT_SELECTOR",
    "nodes": "DBT_RUNNER_NODES",
    "upstream": "DBT_RUNNER_UPSTREAM",
    "upstream_stop": "DBT_RUNNER_UPSTREAM_STOP",
    "reuse": "DBT_RUNNER_REUSE",
    "audit_columns": "DBT_RUNNER_AUDIT_COLUMNS",
    "vars": "DBT_VARS",
    "target": "DBT_TARGET",
    "full_refresh": "DBT_FULL_REFRESH",
    "empty": "DBT_EMPTY",
    "sample": "DBT_SAMPLE",
    "event_time_start": "DBT_EVENT_TIME_START",
    "event_time_end": "DBT_EVENT_TIME_END",
    "trigger": "DBT_RUNNER_TRIGGER",
    "before": "DBT_RUNNER_BEFORE",
    "after": "DBT_RUNNER_AFTER",
    "next_trigger": "DBT_RUNNER_NEXT_TRIGGER",
    "deployed": "DBT_RUNNER_DEPLOYED",
    "wait": "DBT_RUNNER_WAIT",
    "store": "DBT_RUNNER_STORE",
    "run_key": "DBT_RUNNER_RUN_KEY",
    # Not for the runner. It says whose execution this is, when the run key is another task's.
    "owner": "AIRFLOW_OWNER_KEY",
}
_SELECTION = ("select", "exclude", "selector", "nodes")
_FILTERS = ("resource_types", "exclude_resource_types", "event_time_start")
_WHAT_IS_BUILT = ("trigger", *_SELECTION, "upstream", "upstream_stop", *_FILTERS)
_HOW_IT_IS_BUILT = ("target", "vars", "full_refresh", "before", "after")
_YES = ("true", "t", "yes", "y", "on", "1")
# Stands for the value of a variable that comes from Secret Manager.
SECRET = "a secret"
# What a job does besides its build. Each is "true" for the job's own, "false" for none, or a value.
AROUND_THE_BUILD = ("before", "after", "next_trigger")
_SHORT_FLAGS = {"-s": "select", "-m": "select", "--models": "select", "-t": "target", "-f": "full_refresh"}


def digest(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts, default=str).encode()).hexdigest()[:20]


def run_key(context: Any) -> str:
    """TASK.ROUND. A retry changes neither part. Clearing raises `max_tries`, and a run made anew starts later."""
    ti = context["ti"]
    task = digest(ti.dag_id, ti.run_id, ti.task_id, ti.map_index)
    return f"airflow-{task}.{digest(ti.max_tries, context['dag_run'].start_date.timestamp())}"


def as_texts(arguments: Mapping[str, object]) -> dict[str, str]:
    """Rendered arguments as the runner reads them."""
    texts = {
        name: _entries(name, value) if name in ("trigger", "before", "after") else _text(value).strip()
        for name, value in arguments.items()
    }
    for name, text in texts.items():
        if not text and name not in ("exclude", "audit_columns"):
            raise AirflowFailException(f"{name} is empty, which a template often causes. Give it a value, or omit it.")
    return texts


def _entries(name: str, value: object) -> str:
    """A command or a location may hold spaces, so several go as JSON."""
    if not isinstance(value, list | tuple):
        return _text(value).strip()
    entries = [_text(entry).strip() for entry in value]
    if not entries and name != "trigger":
        return "false"
    return json.dumps(entries) if entries and all(entries) else ""


def _text(value: object) -> str:
    if isinstance(value, Mapping):
        return json.dumps(value, default=str)
    if isinstance(value, list | tuple):
        return " ".join(map(_text, value))
    if isinstance(value, timedelta):
        return str(int(value.total_seconds()))
    return "" if value is None else str(value)


def variables(
    texts: Mapping[str, str], job_env: Mapping[str, str], job_args: Sequence[str], overridden: Collection[str] = ()
) -> dict[str, str]:
    """The overrides that make the job obey `texts`. Blank unsets a variable.

    `overridden` names the variables in `job_env` that are the task's own.
    """
    wanted = dict(texts)
    if wanted.keys() & {"select", "selector", "nodes"}:
        wanted = dict.fromkeys(_SELECTION, "") | wanted

    # The job's trigger asks for the job's selection, so another selection must not consume it.
    own = "false" if wanted.keys() & {*_SELECTION, "upstream", "upstream_stop"} else "true"
    trigger = wanted.pop("trigger", own)
    if trigger.lower() != "true":
        wanted["trigger"] = "" if trigger.lower() == "false" else trigger
    # A task that asks for a trigger or a next job means it, whatever selection the job has recorded.
    is_meant = ("trigger" in texts and trigger.lower() != "false") or VARIABLES["next_trigger"] in overridden
    if wanted.get("upstream_stop", "").lower() == "false":
        wanted["upstream_stop"] = ""

    # So do its steps. The next job is owed its marker by whichever run consumes the job's own trigger.
    defaults = {"before": own, "after": own, "next_trigger": "true" if trigger.lower() == "true" else own}
    for name in AROUND_THE_BUILD:
        text = wanted.pop(name, "true" if VARIABLES[name] in overridden else defaults[name])
        if text.lower() != "true":
            wanted[name] = "" if text.lower() == "false" else text

    for name, flag in _flags(job_args).items():
        if name in {*wanted, "store"}:
            raise AirflowFailException(
                f"The job's argument {flag} would win over this task. Set {VARIABLES[name]} on the job in its place."
            )

    wanted["store"] = _store(job_env, trigger)
    env = {VARIABLES[name]: text for name, text in wanted.items()}
    # dbt's second spelling of a variable would win too.
    rivals = {name.replace("DBT_", "DBT_ENGINE_", 1) for name in env}
    env |= dict.fromkeys(sorted(rivals & job_env.keys()), "")
    return env | _record({**job_env, **env}, env, overridden, job_args, is_meant)


def _flags(args: Sequence[str]) -> dict[str, str]:
    """The flags among a container's arguments, by the name of their setting."""
    flags = [argument.partition("=")[0] for argument in args if argument.startswith("-")]
    return {
        _SHORT_FLAGS.get(flag[:2]) or _SHORT_FLAGS.get(flag) or flag[2:].removeprefix("no-").replace("-", "_"): flag
        for flag in flags
    }


def _record(
    env: Mapping[str, str], sent: Collection[str], overridden: Collection[str], args: Sequence[str], is_meant: bool
) -> dict[str, str]:
    """DBT_RUNNER_DEPLOYED for an execution with `env`, by which the task's settings count as the job's own."""
    variable = VARIABLES["deployed"]
    names = [name for name in _WHAT_IS_BUILT if is_meant or _variable(name) in sent]
    names += [name for name in _HOW_IT_IS_BUILT if not {*sent, *overridden}.isdisjoint(_spellings(name))]
    record = _mapping(env.get(variable, ""))
    places = {name: env.get(name, "") for name in (record or {}).get("env") or () if name in overridden}
    # To the runner, null stands for any value.
    others = dict.fromkeys(sorted(overridden)) if (record or {}).get("variables") is not None else {}
    # With no record, the runner takes the variables for the job's own.
    if not (names or places or others) or not (is_meant or env.get(variable, "").strip()):
        return {}
    texts = {name: _value(env, name) for name in names}
    if record is None or SECRET in texts.values() or (is_meant and _say_what_to_build(args, record)):
        # No record can be made to match, so the runner must judge without one.
        return {variable: ""}

    # A record without a key such as `vars` leaves it to the variable, and may be for an image that refuses the key.
    record |= {name: text for name, text in texts.items() if name in record or (text and name in _WHAT_IS_BUILT)}
    record |= {"env": record["env"] | places} if places else {}
    record |= {"variables": record["variables"] | others} if others else {}
    if record.get("vars") == "":
        record["vars"] = {}
    if is_meant and record.keys() & {"target", "vars", "defer"} and (defers := _tidy(_value(env, "defer"))):
        record["defer"] = defers.lower() in _YES
    return {variable: json.dumps(record, default=str)}


def _say_what_to_build(args: Sequence[str], record: Mapping[str, Any]) -> bool:
    """Whether the arguments select, or have another command than the record."""
    words = takewhile(lambda word: not word.startswith("-"), args)
    command = " ".join(word for word in words if word != "dbt-runner") or "build"
    selects = any(name in _WHAT_IS_BUILT or f"{name}s" in _FILTERS for name in _flags(args))
    return selects or command != record.get("command", "build")


def _variable(name: str) -> str:
    return VARIABLES.get(name, f"DBT_{name.upper()}")


def _spellings(name: str) -> tuple[str, str]:
    """dbt prefers the first."""
    return _variable(name).replace("DBT_", "DBT_ENGINE_", 1), _variable(name)


def _value(env: Mapping[str, str], name: str) -> str:
    return next(filter(None, (env.get(each, "").strip() for each in _spellings(name))), "")


def _tidy(text: str) -> str:
    return text.strip().strip("'\"")


def _mapping(text: str) -> dict[str, Any] | None:
    text = _tidy(text) if _tidy(text).startswith("{") else text
    try:
        record = json.loads(text or "{}")
    except ValueError:
        try:
            record = yaml.safe_load(text)
        except yaml.YAMLError:
            return None
    return record if isinstance(record, dict) else None


def _store(job_env: Mapping[str, str], trigger: str) -> str:
    """The store that the job has by itself, so that every execution takes the same lock."""
    store, own_trigger = (_tidy(job_env.get(VARIABLES[name], "")) for name in ("store", "trigger"))
    for locations in (own_trigger, trigger):
        buckets = set(re.findall(r'(?:^|")gs://([^/"]+)', locations))
        if not store and len(buckets) == 1:
            store = f"gs://{buckets.pop()}/_dbt_runner"
    if not store.startswith("gs://"):
        raise AirflowFailException(
            f"The job's DBT_RUNNER_STORE is {store or 'not set'}, so its outcome cannot be read. "
            "Set it on the job, as a plain value, to gs://BUCKET/FOLDER."
        )
    return store.rstrip("/") + "/"
