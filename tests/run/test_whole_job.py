"""Two feeds, a staging macro, a freshness gate, the build, docs, and a second job that the first one starts."""

import json

import pytest

from tests.worker.tables import APPEND, TABLES, models, ref, source

STAGE = """
{% macro stage(feeds) %}
  {% for feed in feeds %}{% do run_query("create or replace table " ~ feed ~ " as from landed_" ~ feed) %}{% endfor %}
{% endmacro %}
"""
SOURCES = """
sources:
- name: raw
  schema: main
  config: {loaded_at_field: ts, freshness: {error_after: {count: 1, period: day}}}
  tables: [{name: orders}, {name: rates}]
"""


@pytest.mark.thorough
def test_a_chain_from_two_feeds_to_a_second_job(job, gcs):
    bodies = models(
        sales=f"select o.v * r.v as v from {source('orders')} o, {source('rates')} r",
        ledger=APPEND + f"select v from {ref('sales')}",
    )
    job.new_project(bodies | {"macros/stage.sql": STAGE, "models/sources.yml": SOURCES}, TABLES)
    job.env["DBT_RUNNER_STORE"] = None
    sales = {
        "DBT_SELECT": "sales",
        "DBT_RUNNER_TRIGGER": json.dumps(["gs://landing/orders/_READY", "gs://landing/rates/_READY"]),
        "DBT_RUNNER_BEFORE": "run-operation stage --args '{feeds: [orders, rates]}'\nsource freshness",
        "DBT_RUNNER_AFTER": "docs generate",
        "DBT_RUNNER_NEXT_TRIGGER": "gs://landing/finance/_READY",
    }
    finance = {"DBT_SELECT": "ledger", "DBT_RUNNER_TRIGGER": "gs://landing/finance/_READY"}

    def land(feed, value, days_old=0):
        age = f"interval {days_old} day"
        job.rows(f"create or replace table landed_{feed} as select {value} as v, (now() at time zone 'utc') - {age} ts")
        gcs.put(f"{feed}/_READY")

    def markers():
        return sorted(name.partition("/")[0] for name in gcs.buckets["landing"] if name.endswith("_READY"))

    land("orders", 3)
    assert "rates/_READY" in job.run(**sales).expect("idle", 0).finished["message"]
    land("rates", 2, days_old=5)
    assert "raw.rates" in job.run(**sales).expect("failed", 1).finished["message"]
    job.run(**finance).expect("idle", 0)
    assert markers() == ["orders", "rates"]

    land("rates", 7)
    run = job.run(**sales).expect("succeeded", 0)
    assert markers() == ["finance"]
    stored = gcs.buckets["landing"]
    assert b"model.tiny.ledger" in stored["_dbt_runner/docs/index.html"].data
    assert run.finished["docs"].encode() in stored[f"_dbt_runner/runs/{run.finished['run_id']}/report.html"].data

    assert job.run(**finance).expect("succeeded", 0).statuses == {"ledger": "success"}
    job.run(**finance).expect("idle", 0)
    assert (markers(), job.rows("from ledger")) == ([], [(21,)])
