"""Steps on the BigQuery adapter: their labels, the budget, and their turns among other runs."""

import pytest

from tests.rig.processes import wait_for

MACROS = """
{% macro stage() %}
  {% do run_query("create or replace table " ~ source('raw', 'feed') ~ " as select 2 v, current_timestamp() ts") %}
{% endmacro %}
{% macro slow() %}{% do run_query("select 'is slow'") %}{% endmacro %}
{% macro quick() %}{% do run_query("select 'is quick'") %}{% endmacro %}
{% macro tidy() %}
  {% for row in run_query("select 'x'") %}
    {% do run_query("drop table if exists " ~ target.schema ~ "." ~ row[0]) %}{% endfor %}
{% endmacro %}
"""
SOURCES = """
sources:
- name: raw
  schema: "{{ target.schema }}"
  config: {loaded_at_field: ts, freshness: {error_after: {count: 1, period: day}}}
  tables: [{name: feed}]
"""


@pytest.fixture
def job(job, bigquery):
    bigquery.rows("create schema if not exists {dataset}")
    bigquery.rows("create table {dataset}.feed as select 1 v, timestamp '2001-01-01' ts")
    files = {"models/total.sql": "select v, 'is total' as name from {{ source('raw', 'feed') }}"}
    files |= {"models/apart.sql": "select 1 as v", "macros/steps.sql": MACROS, "models/sources.yml": SOURCES}
    job.new_project(files, "models: {+materialized: table}").env |= {"DBT_TARGET": "cloud", "DBT_SELECT": "total"}
    return job


def test_steps_are_labelled_billed_and_held_to_the_budget(job, bigquery):
    bigquery.billed = {"select 2 v": 3000, "max_loaded_at": 500}
    job.env["DBT_RUNNER_BEFORE"] = "run-operation stage\nsource freshness"
    run = job.run().expect("succeeded", 0)
    billed = {event["node"]: event.get("bytes_billed") for event in run.events("node_finished")}
    assert (billed["step.before_1.run-operation stage"], billed["source.tiny.raw.feed"]) == (3000, 500)
    assert (run.finished["bytes_billed"], bigquery.rows("select v from {dataset}.total")) == (3500, [("2",)])
    labels = [each["configuration"]["labels"] for each in bigquery.jobs.values()]
    assert {each["dbt_runner_run"] for each in labels} == {run.finished["run_id"]}
    assert labels[0]["dbt_runner_node"] == "step_before_1_run-operation_stage"

    bigquery.jobs.clear()
    assert "Over budget" in job.run(DBT_RUNNER_MAX_BYTES_BILLED="2000").expect("failed", 1).finished["message"]
    assert not any("is total" in sql for sql in bigquery.queries)


def test_equal_counts_do_not_clear_a_source_that_a_retrys_step_has_written(job, bigquery):
    job.env |= {"DBT_RUNNER_BEFORE": "run-operation stage", "DBT_RUNNER_RUN_KEY": "night"}
    job.write({"macros/broken.sql": "{% macro broken() %}{{ exceptions.raise_compiler_error('no') }}{% endmacro %}"})
    job.run(DBT_RUNNER_AFTER="run-operation broken").expect("failed", 1)
    assert "total" in job.run(DBT_RUNNER_AFTER="run-operation broken").expect("failed", 1).statuses

    job.write({"macros/steps.sql": MACROS.replace("select 2 v", "select 3 v")}).run().expect("succeeded", 0)
    assert bigquery.rows("select v from {dataset}.total") == [("3",)]


def test_steps_take_turns_and_a_stop_cancels_theirs(job, bigquery):
    bigquery.hold = "is slow"
    first = job.start(DBT_RUNNER_AFTER="run-operation slow")
    wait_for(lambda: bigquery.running)
    job.env |= {"DBT_SELECT": "apart", "DBT_RUNNER_LOCK_WAIT": "2s"}
    job.run().expect("succeeded", 0)
    late = job.run(DBT_RUNNER_BEFORE="run-operation quick").expect("timed_out", 3)
    assert "the project's hooks" in late.finished["message"]
    first.process.terminate()
    first.expect("stopped", 143)
    assert not bigquery.running and not any("is quick" in sql for sql in bigquery.queries)


@pytest.mark.parametrize(("macro", "awaited"), [("stage", ".feed"), ("tidy", "the warehouse")])
def test_a_macro_waits_for_the_readers_of_what_it_may_write(job, bigquery, macro, awaited):
    bigquery.hold = "is total"
    job.start()
    wait_for(lambda: bigquery.running)
    late = job.run("run-operation", macro, DBT_RUNNER_LOCK_WAIT="2s").expect("timed_out", 3)
    assert awaited in late.finished["message"]
    assert bigquery.rows("select v from {dataset}.feed") == [("1",)]
