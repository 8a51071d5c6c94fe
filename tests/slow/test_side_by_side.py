"""Jobs that overlap, with real dbt on the BigQuery adapter."""

import json

import pytest

from tests.rig.processes import wait_for


@pytest.fixture
def job(job, bigquery):
    job.new_project(
        {
            "models/stage.sql": "select '{{ var('region', 'us') }}' as region",
            "models/window.sql": "{{ config(materialized='view') }} select region from {{ ref('stage') }}",
            "models/daily.sql": "select region, 'is daily' as name from {{ ref('window') }}",
            "models/hourly.sql": "select region, 'is hourly' as name from {{ ref('stage') }}",
            "models/by_name.sql": "select region, 'is by name' as name from {{ target.schema }}.stage",
            "models/apart.sql": "select 1 as id",
        },
        "models: {+materialized: table}\non-run-start: select 1",
    )
    job.env["DBT_TARGET"] = "cloud"
    return job


def test_jobs_share_what_is_current_and_wait_only_for_the_tables_in_their_way(job, bigquery):
    bigquery.hold = "is daily"
    daily = job.start(DBT_SELECT="daily")
    wait_for(lambda: bigquery.running)
    hourly = job.run(DBT_SELECT="hourly").expect("succeeded", 0)
    assert (hourly.statuses, daily.process.poll()) == ({"hourly": "success"}, None)

    # Other vars rewrite the table that `daily` is reading through a view.
    eu = job.start(DBT_SELECT="hourly apart", DBT_VARS="region: eu")
    wait_for(lambda: eu.statuses and eu.events("lock"))
    said = f"{bigquery.dataset}.stage, which run {daily.events()[0]['run_id']} has"
    wait_for(lambda: said in job.run("status").stdout)
    assert (eu.statuses, bigquery.rows("select region from {dataset}.stage")) == ({"apart": "success"}, [("us",)])

    late = job.run(DBT_SELECT="by_name", DBT_RUNNER_LOCK_WAIT="2s").expect("timed_out", 3)
    assert f"Run {eu.events()[0]['run_id']} still had {bigquery.dataset}.stage" in late.finished["message"]

    daily.process.terminate()
    daily.expect("stopped", 143)
    eu.expect("succeeded", 0)
    assert (bigquery.running, bigquery.rows("select region from {dataset}.hourly")) == (set(), [("eu",)])
    status = json.loads((job.store / "runs" / eu.finished["run_id"] / "status.json").read_bytes())
    assert [wait["what"] for wait in status["waits"] if wait["seconds"]] == [f"{bigquery.dataset}.stage"]


@pytest.mark.parametrize(
    ("files", "select"),
    [
        ({}, "state:modified,apart"),
        (
            {"models/apart.sql": "{{ config(post_hook='drop view if exists {{ ref(\"window\") }}') }} select 1 a"},
            "apart",
        ),
    ],
)
def test_a_state_term_or_a_hook_that_writes_a_planned_table_waits_for_every_earlier_run(job, bigquery, files, select):
    bigquery.hold = "is hourly"
    job.write(files).start(DBT_SELECT="hourly")
    wait_for(lambda: bigquery.running)
    late = job.run(DBT_SELECT=select, DBT_RUNNER_LOCK_WAIT="2s").expect("timed_out", 3)
    assert (late.statuses, "still had the warehouse" in late.finished["message"]) == ({}, True)


def test_a_failure_ends_a_run_that_fails_fast_while_a_node_waits(job, bigquery):
    bigquery.hold = "is daily"
    job.write({"models/apart.sql": "select no_such_column"}).start(DBT_SELECT="daily")
    wait_for(lambda: bigquery.running)
    run = job.run("build", "-s", "hourly", "apart", "--fail-fast", DBT_VARS="region: eu").expect("failed", 1)
    assert (run.statuses["apart"], bigquery.rows("select region from {dataset}.stage")) == ("error", [("us",)])


def test_a_run_that_waited_adds_to_the_table_that_an_earlier_one_has_just_made(job, bigquery):
    log = "{{ config(materialized='incremental') }} select '{{ var('who') }}' as who from {{ ref('daily') }}"
    second = []

    def start_second_and_let_it_wait(request, answer):
        if b"is daily" in request.body and not second:
            second.append(job.start(DBT_SELECT="log apart", DBT_VARS="who: second"))
            wait_for(lambda: second[0].statuses)
        return answer()

    bigquery.fault = start_second_and_let_it_wait
    job.write({"models/log.sql": log}).run(DBT_SELECT="log", DBT_VARS="who: first").expect("succeeded", 0)
    assert second[0].expect("succeeded", 0).statuses == {"apart": "success", "log": "success"}
    assert bigquery.rows("select who from {dataset}.log order by 1") == [("first",), ("second",)]


def test_a_run_that_defers_claims_the_tables_that_it_will_read_in_place_of_its_own(job, bigquery):
    job.run(DBT_SELECT="stage").expect("succeeded", 0)
    bigquery.hold = "is first"
    then = "select a, region from {{ ref('first') }}, {{ ref('stage') }}"
    job.write({"models/first.sql": "select 'is first' as a", "models/then.sql": then})
    deferring = "build", "-s", "first+", "--defer", "--state", str(job.store)
    job.start(*deferring, DBT_BIGQUERY_DATASET=f"{bigquery.dataset}_dev")
    wait_for(lambda: bigquery.running)
    late = job.run(DBT_SELECT="stage", DBT_RUNNER_LOCK_WAIT="2s").expect("timed_out", 3)
    assert f"still had {bigquery.dataset}.stage" in late.finished["message"]
