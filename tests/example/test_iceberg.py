"""The example's lakehouse option: the DDL that the real BigQuery adapter sends.

The emulator has neither Iceberg nor external tables, so plain tables stand in for them when rows are checked.
"""

import csv
import re
from types import SimpleNamespace

import jinja2
import pytest

from tests.example.test_example import CLOUDRUN, EXAMPLE, FIRST_BUILD, HOURLY, SECOND_BUILD, SECOND_DELIVERY, contents
from tests.rig.bigquery import PROJECT
from tests.rig.processes import ROOT

LAYERS = ("silver_transactions", "gold_daily_transactions")
BUILT = {name: status for name, status in HOURLY.items() if name != "raw_transactions"}
FIRST_DELIVERY = (EXAMPLE / "seeds" / "raw_transactions.csv").read_text(encoding="utf-8")


def standing_in(delivery):
    """A rewrite that fills a plain table with the delivery, typed by the external table's own columns."""

    def rewrite(sql):
        if not (external := re.search(r"create or replace external table (\S+) \((.+?)\)", sql, re.DOTALL)):
            return re.sub(r"with connection default\s+OPTIONS\(.*?\)", "", sql, flags=re.DOTALL)
        columns = [column.split() for column in external[2].split(",")]
        selects = [
            ", ".join(f"cast('{value}' as {kind}) as {name}" for value, (name, kind) in zip(row, columns, strict=True))
            for row in csv.reader(delivery.splitlines()[1:])
        ]
        return f"create or replace table {external[1]} as select {' union all select '.join(selects)}"

    return rewrite


def take_writes(bigquery):
    """The statements sent since the last call that change a table, in order, each on one line with no comments."""
    bare = (" ".join(re.sub(r"(?s:^\s*/\*.*?\*/)|--.*", "", sql).split()) for sql in bigquery.queries)
    bigquery.jobs.clear()
    # The unit test's scratch table is named after it.
    return [sql for sql in bare if re.match("(create or|merge|drop|alter) ", sql) and "silver_keeps" not in sql]


@pytest.mark.thorough
def test_gold_alone_builds_the_lakehouse_and_a_second_delivery_is_merged(job, bigquery):
    job.copy_project(EXAMPLE)
    job.env |= {
        "DBT_PROFILES_DIR": CLOUDRUN,
        "DBT_LAKEHOUSE_BUCKET": " lake ",
        "DBT_LAKEHOUSE_FILES": r"gs://feed/o'hare\in/*.csv",
    }
    landed, bronze, silver, gold = (
        f"`{PROJECT}`.`{bigquery.dataset}`.`{name}_transactions`"
        for name in ("landed", "bronze", "silver", "gold_daily")
    )

    def iceberg(layer):
        return (
            "with connection default OPTIONS( table_format='iceberg', file_format='parquet', "
            f"storage_uri='gs://lake/_dbt/{bigquery.dataset}/{layer}_transactions' )"
        )

    external_ddl = (
        f"create or replace external table {landed} ( `transaction_id` string, `account_id` string, "
        "`amount_cents` int64, `status` string, `occurred_at` timestamp, `updated_at` timestamp ) "
        r"options ( format = 'CSV', skip_leading_rows = 1, uris = ['gs://feed/o\'hare\\in/*.csv'] )"
    )
    bronze_ddl = (
        f"create or replace table {bronze} {iceberg('bronze')} as ( "
        f"select transaction_id, account_id, amount_cents, status, occurred_at, updated_at from {landed} );"
    )

    def build(delivery, expected, *args):
        """Check what both runs share, and give the statement that wrote silver."""
        bigquery.rewrite = standing_in(delivery)
        run = job.run("build", "--select", "gold_daily_transactions", *args).expect("succeeded", 0)
        assert run.statuses == BUILT
        # dbt 1.11 mistakes the adapter's `storage_uri` for a custom key.
        warnings = [e["message"] for e in run.events() if e.get("dbt_event", "").endswith("Deprecation")]
        assert all("`storage_uri`" in warning and not args for warning in warnings), warnings
        first, second, to_silver, view = take_writes(bigquery)
        assert (first, second) == (external_ddl, bronze_ddl)
        assert f"from {bronze}" in to_silver
        assert view.startswith(f"create or replace view {gold} OPTIONS() as select ")
        assert f"from {silver}" in view
        assert contents(bigquery.rows, bigquery.dataset, LAYERS) == {table: expected[table] for table in LAYERS}
        return to_silver

    created = build(FIRST_DELIVERY, FIRST_BUILD)
    assert created.startswith(f"create or replace table {silver} {iceberg('silver')} as ( with ranked as (")

    # The documented catalogs.yml must lead to the same DDL as the built-in catalog.
    page = (ROOT / "docs" / "iceberg.md").read_text(encoding="utf-8")
    job.write({"catalogs.yml": re.search(r"```yaml\n(.+?)```", page, re.DOTALL)[1]})

    merged = build(SECOND_DELIVERY, SECOND_BUILD, "--vars", "{lakehouse_catalog: lakehouse}")
    assert merged.startswith(f"merge into {silver} as DBT_INTERNAL_DEST using ( with ranked as (")
    assert "DBT_INTERNAL_SOURCE.transaction_id = DBT_INTERNAL_DEST.transaction_id" in merged
    assert re.search("when matched then update set .+ when not matched then insert ", merged)


@pytest.mark.parametrize(
    ("adapter", "bucket", "files", "problem"),
    [
        ("bigquery", "lake", "gs://lake/in/*", None),
        ("duckdb", "lake", "gs://feed/*.csv", "needs a BigQuery target"),
        ("bigquery", "gs://lake", "gs://feed/*.csv", "must be a bucket name"),
        ("bigquery", "la'ke", "gs://feed/*.csv", "must be a bucket name"),
        ("bigquery", "lake", "", "URI with one"),
        ("bigquery", "lake", "gs://feed/*/*.csv", "URI with one"),
        ("bigquery", "lake", "gs://feed*/a.csv", "URI with one"),
        ("bigquery", "lake", "gs://feed/a\nb*", "URI with one"),
        ("bigquery", "lake", "gs://lake/*", "overlaps"),
        ("bigquery", "lake", "gs://lake/_dbt/in/*.csv", "overlaps"),
    ],
)
def test_the_settings_are_checked(adapter, bucket, files, problem):
    """In plain Jinja, since a dbt process for each case would take seconds."""
    problems = []
    macros = (EXAMPLE / "macros" / "lakehouse.sql").read_text(encoding="utf-8")
    template = macros + "{% set lakehouse_bucket = given_bucket %}{{ check_lakehouse_settings() }}"

    jinja2.Template(template, extensions=["jinja2.ext.do"]).render(
        given_bucket=lambda: bucket,
        env_var={"DBT_LAKEHOUSE_FILES": files}.get,
        target={"type": adapter},
        modules={"re": re},
        exceptions=SimpleNamespace(raise_compiler_error=problems.append),
    )

    assert [problem in found for found in problems] == ([True] if problem else [])
