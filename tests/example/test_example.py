"""The main job on the example project, on DuckDB and on the real BigQuery adapter."""

import re

import pytest
import yaml

from tests.rig.processes import ROOT
from tests.rig.storage import BUCKET

EXAMPLE = ROOT / "dbt_project"
CLOUDRUN = ROOT / "cloudrun"

STAGING = {
    "imported_vehicles": "success",
    "stg_imported_vehicles": "success",
    "t:not_null_stg_imported_vehicles_vehicle_id": "pass",
    "t:unique_stg_imported_vehicles_vehicle_id": "pass",
}
HOURLY = {
    "raw_transactions": "success",
    "bronze_transactions": "success",
    "silver_transactions": "success",
    "gold_daily_transactions": "success",
    "t:not_null_bronze_transactions_transaction_id": "pass",
    "t:not_null_bronze_transactions_updated_at": "pass",
    "t:unique_silver_transactions_transaction_id": "pass",
    "t:silver_status_is_known": "pass",
    "t:no_transaction_is_lost": "pass",
    "u:silver_keeps_the_newest_version": "pass",
}
EVERYTHING = {
    **STAGING,
    **HOURLY,
    "vehicle_imports_by_make": "success",
    "vehicle_history": "success",
    "t:unique_vehicle_imports_by_make_make": "pass",
    "trips": "success",
    "long_trips": "success",
    "t:unique_long_trips_trip_id": "pass",
}

COLUMNS = {
    "vehicle_imports_by_make": "make, vehicles, declared_value_usd",
    "vehicle_history": "count(*), count(dbt_valid_to)",
    "long_trips": "trip_id, duration_minutes",
    "silver_transactions": "transaction_id, amount_cents, status",
    "gold_daily_transactions": "transaction_date, transactions, settled_cents",
}
# As strings, which is how BigQuery sends them.
FIRST_BUILD = {
    "vehicle_imports_by_make": [
        ("FALKENAU", "1", "56000"),
        ("KITAKAZE", "3", "69000"),
        ("NORRVIK", "2", "73500"),
    ],
    "vehicle_history": [("6", "0")],
    "long_trips": [("3", "100.5"), ("4", "185.0")],
    "silver_transactions": [
        ("t1", "1250", "settled"),
        ("t2", "4200", "settled"),
        ("t3", "799", "settled"),
        ("t4", "15000", "pending"),
    ],
    "gold_daily_transactions": [("2025-03-01", "2", "5450"), ("2025-03-02", "2", "799")],
}

# t1 is absent, t2 is out of date, t3 repeats, t4 is corrected twice and t5 arrives late.
SECOND_DELIVERY = """\
transaction_id,account_id,amount_cents,status,occurred_at,updated_at
t2,a2,4000,pending,2025-03-01 12:30:00,2025-03-01 12:30:00
t3,a1,799,settled,2025-03-02 08:15:00,2025-03-02 08:15:00
t4,a3,14500,settled,2025-03-02 20:40:00,2025-03-03 09:00:00
t4,a3,14900,settled,2025-03-02 20:40:00,2025-03-03 07:00:00
t5,a2,300,settled,2025-02-27 10:00:00,2025-02-27 10:00:00
t5,a2,300,settled,2025-02-27 10:00:00,2025-02-27 10:00:00
"""
SECOND_BUILD = FIRST_BUILD | {
    "silver_transactions": [
        ("t1", "1250", "settled"),
        ("t2", "4200", "settled"),
        ("t3", "799", "settled"),
        ("t4", "14500", "settled"),
        ("t5", "300", "settled"),
    ],
    "gold_daily_transactions": [
        ("2025-02-27", "1", "300"),
        ("2025-03-01", "2", "5450"),
        ("2025-03-02", "2", "15299"),
    ],
}


def contents(query, schema, tables=COLUMNS):
    found = {table: query(f"select {COLUMNS[table]} from {schema}.{table}") for table in tables}
    return {table: sorted(tuple(map(str, row)) for row in rows) for table, rows in found.items()}


@pytest.mark.cold
def test_the_main_job_on_duckdb_with_a_local_trigger(job):
    job.copy_project(EXAMPLE).drop_trigger()

    run = job.run().expect("succeeded", 0)

    assert run.statuses == EVERYTHING
    assert contents(job.rows, "main") == FIRST_BUILD
    assert not job.trigger.exists()
    assert "deprecated functionality" not in run.stdout.lower()


@pytest.mark.cold
@pytest.mark.thorough
def test_the_main_job_on_bigquery_merges_a_second_delivery(job, gcs, bigquery):
    job.copy_project(EXAMPLE)
    job.env |= {
        "DBT_PROFILES_DIR": CLOUDRUN,
        "DBT_RUNNER_TRIGGER": f"gs://{BUCKET}/inbox/ready",
        "DBT_RUNNER_STORE": None,
        # Blank turns the lakehouse off.
        "DBT_LAKEHOUSE_BUCKET": " ",
    }
    gcs.put("inbox/ready")

    assert job.run().expect("succeeded", 0).statuses == EVERYTHING
    assert contents(bigquery.rows, bigquery.dataset) == FIRST_BUILD
    assert gcs.names("inbox/") == []

    job.write({"seeds/raw_transactions.csv": SECOND_DELIVERY})
    gcs.put("inbox/ready")

    assert job.run(DBT_SELECTOR="hourly").expect("succeeded", 0).statuses == HOURLY
    assert contents(bigquery.rows, bigquery.dataset) == SECOND_BUILD
    assert any(re.search(r"merge into \S*silver_transactions", sql) for sql in bigquery.queries)
    assert gcs.names("inbox/") == []


def test_one_model_builds_on_an_empty_warehouse_with_dbts_own_arguments(job, bigquery):
    job.copy_project(EXAMPLE)

    run = job.run("build", "--target", "cloudrun", "--select", "stg_imported_vehicles")

    assert run.expect("succeeded", 0).statuses == STAGING
    query = "select make, origin_country from {dataset}.stg_imported_vehicles order by vehicle_id"
    assert bigquery.rows(query) == [
        *[("NORRVIK", "SE")] * 2,
        *[("KITAKAZE", "JP")] * 3,
        ("FALKENAU", "DE"),
    ]


def test_the_documented_write_dispositions(job, bigquery):
    """Each recipe in the docs meets a missing, an empty and a filled table, under a full refresh."""
    page = (ROOT / "docs" / "example.md").read_text(encoding="utf-8")
    recipes = dict(re.findall(r"^\| `WRITE_(\w+)` \|.*\| `(.+)` \|$", page, re.MULTILINE))
    files = {"macros/require_empty.sql": re.search(r"```sql\n(.+?)```", page, re.DOTALL)[1]}
    bigquery.rows("create schema {dataset}")
    for disposition, config in recipes.items():
        name = disposition.lower()
        for state in ("missing", "empty", "filled"):
            files[f"models/{name}_{state}.sql"] = "{{ config(" + config + ") }} select 'new' as word"
        bigquery.rows(f"create table {bigquery.dataset}.{name}_empty (word string)")
        bigquery.rows(f"create table {bigquery.dataset}.{name}_filled as select 'old' as word")

    run = job.new_project(files).run("build", "--target", "cloud", "--full-refresh").expect("failed", 1)

    def words(table):
        return sorted(word for (word,) in bigquery.rows(f"select word from {bigquery.dataset}.{table}"))

    assert {model: (status, words(model)) for model, status in run.statuses.items()} == {
        "truncate_missing": ("success", ["new"]),
        "truncate_empty": ("success", ["new"]),
        "truncate_filled": ("success", ["new"]),
        "append_missing": ("success", ["new"]),
        "append_empty": ("success", ["new"]),
        "append_filled": ("success", ["new", "old"]),
        "empty_missing": ("success", ["new"]),
        "empty_empty": ("success", ["new"]),
        "empty_filled": ("error", ["old"]),
    }
    assert "already has rows" in run.stdout


def test_the_two_cloudrun_outputs_agree():
    local, deployed = (yaml.safe_load((folder / "profiles.yml").read_bytes()) for folder in (EXAMPLE, CLOUDRUN))

    output = local["example"]["outputs"]["cloudrun"]
    assert deployed == {"example": {"target": "cloudrun", "outputs": {"cloudrun": output}}}
