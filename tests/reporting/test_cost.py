"""Bytes billed, labels and the budget, with byte counts from the BigQuery proxy."""

import json

import pytest

from runner.settings.values import byte_count

GB = 10**9


@pytest.fixture
def job(job, bigquery):
    job.env["DBT_TARGET"] = "cloud"
    bigquery.billed = {"'costs 1'": GB, "'costs 2'": 2 * GB, "'costs 4'": 4 * GB}
    return job


def test_every_query_is_counted_and_labelled(job, bigquery):
    settings = "on-run-end: select 'costs 4'\nquery-comment: {comment: '{\"team\": \"finance\"}', job-label: true}"
    job.new_project(
        {"models/Orders.sql": "{{ config(pre_hook=\"select 'costs 1'\") }} select 'costs 2' as v"}, settings
    )
    run = job.run(CLOUD_RUN_JOB="nightly", CLOUD_RUN_EXECUTION="nightly-x7k2p").expect("succeeded", 0)

    model, hook = run.events("node_finished")
    assert (model["bytes_billed"], model["slot_ms"], hook["bytes_billed"]) == (3 * GB, 3000, 4 * GB)
    assert model["estimated_usd"] == pytest.approx(0.01705, abs=1e-5)
    assert (run.finished["bytes_billed"], run.finished["slot_ms"]) == (7 * GB, 4500)
    assert "7 GB ($0.04)" in job.run("history").stdout

    (sent,) = [each["configuration"] for each in bigquery.jobs.values() if "costs 2" in json.dumps(each)]
    assert '{"team": "finance"}' in sent["query"]["query"]
    assert sent["labels"].pop("dbt_invocation_id")
    assert sent["labels"] == {
        "team": "finance",
        "dbt_runner_job": "nightly",
        "dbt_runner_run": "nightly-x7k2p",
        "dbt_runner_node": "model_tiny_orders",
    }


def test_a_budget_ends_the_run_and_a_retry_gets_no_new_one(job, bigquery):
    job.new_project(
        {
            "models/first.sql": "select 'costs 1' as v",
            "models/second.sql": "select 'costs 2' as v from {{ ref('first') }}",
            "models/third.sql": "select 'costs 4' as v from {{ ref('second') }}",
        }
    ).drop_trigger()
    bigquery.hold = "'costs 4'"
    over = job.run(DBT_RUNNER_MAX_BYTES_BILLED="2.5GB").expect("failed", 1)
    assert over.finished["message"].startswith("Over budget: billed 3 GB, and DBT_RUNNER_MAX_BYTES_BILLED is 2.5 GB")
    assert (over.statuses["first"], bigquery.running, job.trigger.exists()) == ("success", set(), True)

    bigquery.hold, queries = None, len(bigquery.jobs)
    retry = job.run(DBT_RUNNER_MAX_BYTES_BILLED="2.5GB").expect("failed", 1)
    assert ("3 GB of it in earlier attempts" in retry.finished["message"], len(bigquery.jobs)) == (True, queries)

    raised = job.run(DBT_RUNNER_MAX_BYTES_BILLED="10GB").expect("succeeded", 0)
    assert "first" not in raised.statuses
    assert raised.finished["request_bytes_billed"] == 3 * GB + raised.finished["bytes_billed"]


def test_under_a_row_access_policy_the_tables_sizes_count_as_a_bound(job, bigquery):
    bigquery.rows("create schema {dataset}")
    for table, size in (("secured", 8 * GB), ("joined", 2 * GB), ("unsized", 0)):
        bigquery.rows(f"create table {{dataset}}.{table} (id int64)")
        bigquery.metadata.describe_as(table, numBytes=str(size))
    bigquery.metadata.describe_as("unsized", type="EXTERNAL")
    bigquery.rows("create row access policy mine on {dataset}.secured filter using (true)")
    secured, joined, unsized = (f"{bigquery.dataset}.{table}" for table in ("secured", "joined", "unsized"))
    script = f"select 'costs 4'; select 1 from {secured}, {unsized}"
    job.new_project(
        {
            "models/open.sql": "select 'costs 1' as v",
            "models/free.sql": f"{{{{ config(materialized='view') }}}} select id from {secured}, {{{{ ref('open') }}}}",
            "models/hidden.sql": f"select 'costs 2' as v from {secured}, {joined}, {{{{ ref('open') }}}}"
            " -- {{ ref('free') }}",
        },
        f"models: {{+materialized: table}}\non-run-start: {script}",
    ).drop_trigger()
    bigquery.hold = "'never ends'"
    job.write({"models/last.sql": "select 'never ends' as v from {{ ref('hidden') }}"})

    over = job.run(DBT_RUNNER_MAX_BYTES_BILLED="20GB").expect("failed", 1)
    hook, plain, view, hidden = over.events("node_finished")[:4]
    assert not view.get("bytes_billed")
    # A table counts for 10 MiB at least.
    assert [(each["bytes_billed"], each.get("bytes_billed_is_bound")) for each in (hook, plain, hidden)] == [
        (12 * GB, True),
        (GB, None),
        (10 * GB + 10 * 2**20, True),
    ]
    assert f"does not tell the size of demo-project.{unsized}" in over.transcript
    # The count that stamps `secured` is such a query too, but may not bill more than 10 MiB.
    assert over.finished["message"].startswith("Over budget: billed at most 23 GB, and")
    folder = job.store / "runs" / over.finished["run_id"]
    assert json.loads((folder / "status.json").read_bytes())["bytes_billed_is_bound"]
    assert all(
        "at most 23 GB" in text for text in (job.run("history").stdout, (job.store / "overview.html").read_text())
    )
    assert all(words in (folder / "report.html").read_text() for words in ("<dd>at most 23 GB", "<td>at most 10 GB"))

    retry = job.run(DBT_RUNNER_MAX_BYTES_BILLED="20GB").expect("failed", 1).finished
    assert "billed at most 23 GB (at most 23 GB of it in earlier attempts)" in retry["message"]
    assert (retry.get("bytes_billed_is_bound"), retry["request_bytes_billed_is_bound"]) == (None, True)


def test_sizes_as_people_type_them():
    assert {byte_count(text) for text in ("500GB", "500 gb", "500G", "0.5TB", "500000000000")} == {500 * GB}
    assert byte_count("1.5TiB") == 3 * 2**39
    for text in ("0", "-1GB", "1,5GB", "lots"):
        with pytest.raises(ValueError, match="not a size"):
            byte_count(text)
