"""Short ways to write a project's models, and to read what a run did to their tables."""

from datetime import UTC, datetime, timedelta

from tests.rig.processes import short

TABLES = "models: {+materialized: table}\n"
APPEND = "{{ config(materialized='incremental') }} "
MERGES = "{{ config(materialized='incremental', unique_key='id') }} "
FILES = "select unnest({{ fromjson(env_var('DBT_RUN_TRIGGERS', '[]')) }}::text[]) as file"


def models(**bodies):
    return {f"models/{name}.sql": body for name, body in bodies.items()}


def ref(name):
    return f"{{{{ ref('{name}') }}}}"


def source(name):
    return f"{{{{ source('raw', '{name}') }}}}"


def sources(*names):
    tables = ", ".join(f"{{name: {name}, config: {{event_time: ts}}}}" for name in names)
    return {"models/sources.yml": f"sources: [{{name: raw, schema: main, tables: [{tables}]}}]"}


def day(ago):
    return (datetime.now(UTC) - timedelta(days=ago)).date().isoformat()


def daily_batches(days_back):
    strategy = "materialized='incremental', incremental_strategy='microbatch'"
    return f"{{{{ config({strategy}, event_time='ts', batch_size='day', begin='{day(days_back)}') }}}} "


def values(job, *tables):
    """The one value of each table."""
    return list(job.rows("select " + ", ".join(f"(from {table})" for table in tables))[0])


def counts(job, *tables):
    return list(job.rows("select " + ", ".join(f"(select count(*) from {table})" for table in tables))[0])


def whys(run):
    return {short(event["node"]): event["why"] for event in run.events("node_finished") if "why" in event}


def reused(run):
    return {short(event["node"]) for event in run.events("node_reused")}


def upload(job, *names):
    job.env["DBT_RUNNER_TRIGGER"] = f"{job.trigger.parent}/*.done"
    for name in names:
        (job.trigger.parent / f"{name}.done").touch()


def pending(job):
    return sorted(path.stem for path in job.trigger.parent.iterdir())
