"""`ci` on the BigQuery adapter, and on a large project."""

import re

import pytest

from tests.rig.bigquery_sql import statements
from tests.rig.processes import wait_for
from tests.worker.ci.project import CHANGED_ORDERS, check, make_production, row_counts, start_check, summary
from tests.worker.tables import TABLES, models, ref, reused


@pytest.fixture
def cloud(job, bigquery):
    job.env["DBT_TARGET"] = "cloud"
    return bigquery


@pytest.mark.parametrize("target", ["local", "cloud"])
def test_one_change_in_two_hundred_models_builds_it_and_its_descendants(job, target, request):
    if target == "cloud":
        request.getfixturevalue("cloud")
    rows = " union all ".join(f"select {id} as id, {id} as v" for id in range(10))
    bodies = {
        f"c{chain}_{step}": f"select id, v from {ref(f'c{chain}_{step - 1}')}" if step else rows
        for chain in range(40, 60)
        for step in range(10)
    }
    keys = "models: [{name: c42_8, columns: [{name: id, data_tests: [unique]}]}]"
    job.new_project(models(**bodies) | {"models/keys.yml": keys}, TABLES).start().wait(900).expect("succeeded", 0)
    changed = f"select id, if(id < 3, v + 1, v) as v from {ref('c42_6')} where id < 8 union all select 10, 0"
    run = check(job.write(models(c42_7=changed))).expect("succeeded", 0)
    assert set(run.statuses) == {"c42_7", "c42_8", "c42_9", "t:unique_c42_8_id"}
    assert row_counts(job) == {"c42_7": [10, 9], "c42_8": [10, 9, 1, 2, 3], "c42_9": [10, 9]}


def test_no_statement_or_call_writes_outside_the_pull_requests_datasets(job, cloud):
    prefix, pr = f"{cloud.dataset}_", cloud.dataset[-8:]
    cloud.billed = {"create or replace table.*orders": 5_000_000}
    make_production(job, cloud.rows, prefix)
    before, store = cloud.tables(), sorted(job.stored_texts())
    calls = []
    cloud.jobs.clear()
    cloud.fault = lambda request, answer: calls.append(request) or answer()
    cloud.billed = {"create or replace table.*orders": 7_000_000}

    grants = "grants={'roles/bigquery.dataViewer': ['user:a@example.com']}, database='elsewhere', schema="
    job.write(models(orders=CHANGED_ORDERS, added=f"{{{{ config({grants}'x') }}}} select 1 as v"))
    check(job, pr=pr).expect("succeeded", 0)
    expected = {"orders": [3, 4, 2, 1, 1], "history": [3, 5, 2, 0, 0], "kept": [3, 5, 2, 0, 0], "added": [1]}
    assert row_counts(job) == expected
    assert re.search(r"(?m)^\| `orders` .* \| 14 MB \| 10 MB \|$", summary(job)) and "- `added`: `grants`" in summary(
        job
    )
    assert "retyped `amount: INT64 to NUMERIC" in summary(job)
    assert sum(" clone " in sql for sql in cloud.queries) == 2 and not any("grant " in sql for sql in cloud.queries)

    assert reused(check(job, pr=pr).expect("succeeded", 0)) == set(expected) and row_counts(job) == expected
    assert sum("md5(" in sql and "keyed" in sql for sql in cloud.queries) == 3

    drops = "{% if execute %}{% do adapter.drop_relation(ref('base')) %}{% endif %}"
    failed = check(job.write(models(orders=CHANGED_ORDERS + drops)), pr=pr).expect("failed", 1)
    assert "may not write outside" in failed.transcript

    check(job, "--clean", pr=pr).expect("succeeded", 0)
    made = [call.json() for call in calls if call.method == "POST" and call.path.endswith("/datasets")]
    assert {each["defaultTableExpirationMs"] for each in made} == {"604800000"}
    written = {each.target[1] for sql in cloud.queries for each in statements(sql) if each.target}
    written |= {call.path.split("/")[6] for call in calls if call.method != "GET" and "/datasets/" in call.path}
    assert written == {each["datasetReference"]["datasetId"] for each in made}
    assert all(name.startswith(f"dbt_pr_{pr}__") for name in written)
    assert (cloud.tables(), sorted(job.stored_texts())) == (before, store)


def test_a_later_push_supersedes_a_check_and_the_budget_applies(job, cloud):
    pr = cloud.dataset[-8:]
    job.new_project(models(a="select 1 as v"), TABLES).run().expect("succeeded", 0)
    cloud.hold = "first push"
    first = start_check(job.write(models(a="select 'first push' as v")), pr=pr)
    wait_for(lambda: cloud.running)
    second = check(job.write(models(a="select 2 as v")), pr=pr).expect("succeeded", 0)
    assert f"Superseded by run {second.finished['run_id']}" in first.expect("stopped", 143).finished["message"]
    assert "passed" in summary(job) and len(cloud.cancelled) == 1

    cloud.billed = {"select 3": 2000}
    check(job.write(models(a="select 3 as v")), pr=pr, DBT_RUNNER_MAX_BYTES_BILLED="1000").expect("failed", 1)
    assert "Over budget" in summary(job)
