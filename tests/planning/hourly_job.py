"""An hourly job that reads a daily mart above a nightly snapshot."""

from tests.worker.tables import TABLES, models, ref

DAILY = "{{ config(tags=['daily']) }} "
SNAPSHOT = """{%% snapshot nightly %%}
{{ config(unique_key='id', strategy='check', check_cols='all', %s) }} from feed
{%% endsnapshot %%}"""


def with_hourly_job(job):
    job.rows("create table feed as select 1 as id, 10 as v")
    bodies = models(
        stage=f"select id, v from {ref('nightly')} where dbt_valid_to is null",
        mart=DAILY + "from " + ref("stage"),
        inlined="{{ config(tags=['daily'], materialized='ephemeral') }} from " + ref("quick"),
        quick="from feed",
        hourly=f"select m.v from {ref('mart')} m, {ref('inlined')}",
    )
    tests = """
models:
  - {name: mart, columns: [{name: v, data_tests: [not_null]}]}
  - {name: hourly, columns: [{name: v, data_tests: [{relationships: {to: ref('stage'), field: v}}]}]}
"""
    job.env |= {"DBT_SELECT": "hourly", "DBT_RUNNER_UPSTREAM_STOP": "tag:daily"}
    return job.new_project(bodies | {"snapshots/s.sql": SNAPSHOT % "tags=['daily']", "models/s.yml": tests}, TABLES)
