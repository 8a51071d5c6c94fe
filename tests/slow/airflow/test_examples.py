"""The example DAGs, on the example project."""

from collections import Counter

import pytest

from tests.rig.processes import ROOT

HOURLY = {"raw_transactions", "bronze_transactions", "silver_transactions", "gold_daily_transactions"}


@pytest.fixture
def shop(site):
    site.job.copy_project(ROOT / "dbt_project")
    return site


def quick(dag):
    for task in dag.tasks:
        task.polling_period_seconds = 0.3
    return dag


def test_one_task_waits_for_a_file_builds_and_deletes_it(shop):
    def has_looked():
        return any("_READY" in request.target for request in shop.storage.requests)

    shop.once(has_looked, lambda: shop.storage.put("transactions/_READY"))
    run = shop.test(quick(shop.example("dbt_on_file")["dbt_on_file"]))

    assert run.states == {"build": "success"}
    assert shop.tables == HOURLY
    assert shop.storage.names("transactions/") == []
    [execution] = shop.executions
    summary = run.xcom("build")
    assert (summary["execution"], summary["outcome"]) == (execution.name, "succeeded")
    assert summary["counts"] == execution.run.wait().finished["counts"]


def test_tags_replace_the_jobs_selection_and_leave_its_trigger(shop):
    shop.cloud.env = {"DBT_SELECTOR": "daily", "DBT_EXCLUDE": "trips", "DBT_RUNNER_TRIGGER": "gs://landing/ready"}
    shop.storage.put("ready")
    dags = shop.example("dbt_by_tag")

    assert shop.test(quick(dags["dbt_hourly"])).states == {"build": "success"}
    assert shop.tables == HOURLY
    assert shop.test(quick(dags["dbt_daily"]), run_conf={"minutes": 0}).states == {"build": "success"}
    assert shop.rows("select count(*) from long_trips") == shop.rows("select count(*) from trips")
    assert shop.storage.names("ready") == ["ready"]
    assert {execution.env["DBT_RUNNER_STORE"] for execution in shop.executions} == {"gs://landing/_dbt_runner/"}


def test_two_parts_run_every_model_and_test_once(shop):
    everything = Counter(node["unique_id"] for node in shop.plan()["nodes"])
    run = shop.test(quick(shop.example("dbt_in_two_parts")["dbt_in_two_parts"]))

    assert run.states == {"first": "success", "score": "success", "rest": "success"}
    first, rest = ([event["node"] for event in each.run.events("node_finished")] for each in shop.executions)
    assert Counter(first + rest) == everything
    assert "model.example.bronze_transactions" in first
    assert {"model.example.silver_transactions", "test.example.no_transaction_is_lost"} <= set(rest)
    assert shop.rows("select count(*) > 0 from gold_daily_transactions") == [[True]]


def test_a_task_per_model(shop):
    shop.plan("--select", "tag:hourly")
    dag = shop.example("dbt_per_model")["dbt_per_model"]
    run = shop.test(quick(dag))

    tasks = {f"dbt.{name}" for name in (*HOURLY, "no_transaction_is_lost", "start", "finish")}
    assert run.states == dict.fromkeys([*tasks, "export"], "success")
    assert (len(shop.executions), shop.tables) == (1, HOURLY)
    assert sorted(run.xcom("dbt.silver_transactions")["nodes"].values()) == ["pass", "pass", "pass", "success"]
