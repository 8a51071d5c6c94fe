"""From a task's arguments to the variables of one execution."""

import hashlib
import json
import re
from collections.abc import Collection, Mapping, Sequence
from datetime import timedelta
from typing import Any

from .versions import AirflowFailException

VARIABLES = {
    "select": "DBT_SELECT",
    "exclude": "DBT_EXCLUDE",
    "selector": "DBT_SELECTOR",
    "nodes": "DBT_RUNNER_NODES",
    "upstream": "DBT_RUNNER_UPSTREAM",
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
    own = "false" if wanted.keys() & {*_SELECTION, "upstream"} else "true"
    trigger = wanted.pop("trigger", own)
    if trigger.lower() != "true":
        wanted["trigger"] = "" if trigger.lower() == "false" else trigger
    # A task that asks for a trigger or a next job means it, whatever selection the job has recorded.
    if ("trigger" in texts and trigger.lower() != "false") or VARIABLES["next_trigger"] in overridden:
        wanted["deployed"] = ""

    # So do its steps. The next job is owed its marker by whichever run consumes the job's own trigger.
    defaults = {"before": own, "after": own, "next_trigger": "true" if trigger.lower() == "true" else own}
    for name in AROUND_THE_BUILD:
        text = wanted.pop(name, "true" if VARIABLES[name] in overridden else defaults[name])
        if text.lower() != "true":
            wanted[name] = "" if text.lower() == "false" else text

    for argument in job_args:
        flag = argument.partition("=")[0]
        name = _SHORT_FLAGS.get(flag[:2]) or _SHORT_FLAGS.get(flag) or flag[2:].removeprefix("no-").replace("-", "_")
        if flag.startswith("-") and name in {*wanted, "store"}:
            raise AirflowFailException(
                f"The job's argument {flag} would win over this task. Set {VARIABLES[name]} on the job in its place."
            )

    wanted["store"] = _store(job_env, trigger)
    # An image that is older than a variable refuses it, even when it is blank.
    needless = {name for name in AROUND_THE_BUILD if not wanted.get(name) and VARIABLES[name] not in job_env}
    env = {VARIABLES[name]: text for name, text in wanted.items() if name not in needless}
    # dbt's second spelling of a variable would win too.
    rivals = {name.replace("DBT_", "DBT_ENGINE_", 1) for name in env}
    return env | dict.fromkeys(sorted(rivals & job_env.keys()), "")


def _store(job_env: Mapping[str, str], trigger: str) -> str:
    """The store that the job has by itself, so that every execution takes the same lock."""
    store, own_trigger = (job_env.get(VARIABLES[name], "").strip().strip("'\"") for name in ("store", "trigger"))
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
