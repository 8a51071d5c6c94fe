"""A project that does all it can to write to fixed places, and ways to check a pull request of it."""

import re

from tests.worker.tables import models, ref

SETTINGS = """
models: {+materialized: table}
on-run-start: "insert into {{ var('p') }}raw.log values ('start')"
on-run-end: "insert into {{ var('p') }}raw.log values ('end')"
vars: {p: %s}
"""
HOOKS = [
    "insert into {{ var('p') }}raw.log values ('hook')",
    "create or replace table {{ this }} as select * from {{ this }} where id != 0",
]
ORDERS = f"{{{{ config(schema='marts', post_hook={HOOKS}) }}}} select id, amount, 'x' as note from {ref('base')}"
CHANGED_ORDERS = (
    f"{{{{ config(schema='marts', post_hook={HOOKS}) }}}} "
    f"select id, cast(if(id = 2, 987654, amount) as numeric) as amount, 1 as flag from {ref('base')} where id != 3 "
    "union all select 4, 40, 1 union all select 5, 50, 1"
)
FILES = {
    **models(
        base="select * from {{ source('raw', 'orders') }}",
        orders=ORDERS,
        apart="select {{ var('days', 1) }} as days",
        history="{{ config(materialized='incremental', unique_key='id') }} "
        "{% if execute %}{% do run_query('insert into ' ~ var('p') ~ \"raw.log values ('jinja')\") %}{% endif %} "
        f"select id, '{{{{ 'later' if is_incremental() else 'first' }}}}' as way from {ref('orders')} "
        "{% if is_incremental() %} where id not in (select id from {{ this }}) {% endif %}",
    ),
    "macros/names.sql": "{% macro generate_schema_name(name, node) %}{{ var('p') }}{{ name or 'core' }}{% endmacro %}",
    "snapshots/kept.sql": "{% snapshot kept %}{{ config(target_schema=var('p') ~ 'snapshots', unique_key='id', "
    f"strategy='check', check_cols=['id']) }}}} select id from {ref('orders')} {{% endsnapshot %}}",
    "models/schema.yml": """
sources: [{name: raw, schema: "{{ var('p') }}raw", tables: [{name: orders}]}]
models:
- {name: orders, columns: [{name: id, data_tests: [{unique: {config: {store_failures: true}}}]}]}
exposures: [{name: board, type: dashboard, owner: {name: Sales}, depends_on: ["ref('history')"]}]
""",
}


def make_production(job, execute, prefix="p_"):
    execute(f"create schema {prefix}raw")
    execute(f"create table {prefix}raw.log (what string)")
    rows = " union all ".join(f"select {id} as id, {10 * id} as amount" for id in (0, 1, 2, 3))
    execute(f"create table {prefix}raw.orders as {rows}")
    job.new_project(FILES, SETTINGS % prefix).run(DBT_VARS="days: 3").expect("succeeded", 0)


def start_check(job, *args, pr="7", **env):
    stores = {"DBT_RUNNER_PRODUCTION_STORE": job.store, "DBT_RUNNER_STORE": job.folder / "ci"}
    return job.start("ci", "--pr", pr, "--summary", "summary.md", *args, **(stores | env))


def check(job, *args, **env):
    return start_check(job, *args, **env).wait()


def summary(job):
    return (job.folder / "summary.md").read_text()


def row_counts(job):
    """For each model: rows in production, rows here, added, removed and changed."""
    rows = re.findall(r"(?m)^\| `(\w+)` \|[^|]*\|(.*)\|[^|]*\|[^|]*\|$", summary(job))
    return {name: [int(cell.replace(",", "")) for cell in cells.split("|") if cell.strip()] for name, cells in rows}
