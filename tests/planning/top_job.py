"""A job that selects `top`, and a feed of 90 rows."""

import json

DEV = "    dev: {type: duckdb, schema: dev, path: \"{{ env_var('DBT_DUCKDB_PATH') }}\"}\n"
LIMITED = "from feed where id < {{ var('most', 90) }}"
SNAPSHOT = "{% snapshot base %}{{ config(unique_key='id', strategy='check', check_cols='all') }}"
SNAPSHOT += LIMITED + "{% endsnapshot %}"


def start_hooks(*statements):
    return "on-run-start: " + json.dumps(statements)


def with_top_job(job):
    job.rows(
        "create table feed as select range as id, now() as ts from range(90); create table feed_2 as from feed limit 2"
    )
    job.env |= {"DBT_SELECT": "top", "DBT_RUNNER_DEPLOYED": json.dumps({"select": "top", "vars": {}})}
    return job
