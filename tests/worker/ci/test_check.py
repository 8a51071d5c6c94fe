"""`ci` on DuckDB. tests/slow/test_pull_requests.py has the BigQuery adapter and the large project."""

import pytest

from tests.worker.ci.project import CHANGED_ORDERS, ORDERS, check, make_production, row_counts, summary
from tests.worker.tables import APPEND, TABLES, daily_batches, day, models, ref, reused, source, sources


def everything(job):
    tables = job.rows("select table_schema || '.' || table_name from information_schema.tables")
    schemas = job.rows("select schema_name from information_schema.schemata order by all")
    return schemas, {name: job.rows(f"from {name} order by all") for (name,) in tables}


def test_a_check_builds_beside_production_and_cleaning_leaves_exactly_production(job):
    make_production(job, job.rows)
    job.rows("create schema dbt_pr_7__mine")
    production, store = everything(job), sorted(job.stored_texts())
    job.drop_trigger()
    assert check(job).expect("succeeded", 0).statuses == {} and "on-run-start-0`" in summary(job)

    first = check(job.write(models(orders=CHANGED_ORDERS)), pr="#7").expect("succeeded", 0)
    assert set(first.statuses) == {"orders", "history", "kept", "t:unique_orders_id"}
    assert row_counts(job) == {"orders": [3, 4, 2, 1, 1], "history": [3, 5, 2, 0, 0], "kept": [3, 5, 2, 0, 0]}
    assert job.rows("select way, count(*) from dbt_pr_7__p_core.history group by 1 order by 1") == [
        ("first", 3),
        ("later", 2),
    ]
    for said in (
        "added `flag`; removed `note`; retyped `amount: INTEGER to DECIMAL(18,3)`",
        "- `board`",
        "- `orders`: `insert p_raw.log`",
        "- `history`: `insert p_raw.log`",
        "on-run-start-0`: `a hook of the project`",
    ):
        assert said in summary(job)
    assert "987654" not in summary(job)
    assert {name: rows for name, rows in everything(job)[1].items() if "dbt_pr_" not in name} == production[1]

    # The second push starts from production's table again, and not from the first push's.
    job.write(models(orders=CHANGED_ORDERS.replace("select 5,", "select 6,")))
    check(job).expect("succeeded", 0)
    assert job.rows("select id from dbt_pr_7__p_core.history order by 1") == [(1,), (2,), (3,), (4,), (6,)]

    history = (job.project / "models/history.sql").read_text()
    check(job.write(models(orders=ORDERS, history=history + " -- edited"))).expect("succeeded", 0)
    assert row_counts(job) == {"history": [3, 3, 0, 0, 0]}

    check(job.write(models(orders=ref("abandoned"))), "--clean").expect("succeeded", 0)
    assert (everything(job), sorted(job.stored_texts()), job.trigger.exists()) == (production, store, True)


def test_a_later_push_reuses_and_what_production_lacks_is_built(job):
    job.rows(f"create table events as select 1 as v, unnest(['{day(9)}', '{day(0)}']::timestamp[]) as ts")
    files = models(
        gone="select 1 as v",
        stays="select 2 as v",
        both=f"select * from {ref('gone')} union all select * from {ref('stays')}",
        log=APPEND + f"select * from {ref('both')}",
    )
    job.new_project(files | sources("events"), TABLES).run().expect("succeeded", 0)
    job.rows("drop table gone")
    job.write(
        models(both=files["models/both.sql"] + " where true", days=daily_batches(30) + f"from {source('events')}")
    )
    assert set(check(job).expect("succeeded", 0).statuses) == {"gone", "both", "log", "days"}
    assert row_counts(job) == {"gone": [1], "both": [2, 2], "log": [2, 4], "days": [1]}

    again = check(job.write({"tests/none.sql": f"select * from {ref('log')}"})).expect("failed", 1)
    assert (reused(again), row_counts(job)["log"]) == ({"gone", "both", "log", "days"}, [2, 4])
    assert "## dbt check: failed" in summary(job) and "**fail** `none` in `tests/none.sql`: `4 rows`" in summary(job)

    job.write(models(both="select 'private'::int as v"))
    assert "private" in check(job).expect("failed", 1).transcript and "private" not in summary(job)

    other = check(job, DBT_DUCKDB_PATH=job.folder / "dev.duckdb").expect("refused", 2)
    assert "production's DBT_TARGET" in other.finished["message"]


def test_what_would_break_production_fails_and_what_cannot_be_checked_is_listed(job):
    contract = "config: {contract: {enforced: true}, on_schema_change: fail}"
    column = "{name: v, data_type: int, constraints: [{type: not_null}]}"
    files = models(
        parent="select 1 as v",
        reader=f"select v from {source('parent')}",
        strict=APPEND + "select 1 as v",
        numbered="select 0 as id",
        audited="{{ config(post_hook='insert into {{ this.schema }}.audit values (1)') }} select 1 as v",
        eu="{{ config(enabled=var('eu', false)) }} select 1 as v",
    )
    files |= {
        "seeds/codes.csv": "a\n1\n",
        "models/strict.yml": f"models: [{{name: strict, {contract}, columns: [{column}]}}]",
    }
    job.rows("create table audit (v int); create table parent as select 1 as v")
    job.rows("create sequence ids; create macro next_id() as nextval('ids'); create macro id() as next_id()")
    job.new_project(files | sources("parent"), TABLES).run(DBT_VARS="eu: true").expect("succeeded", 0)
    changes = models(parent="select 1 as w", strict=APPEND + "select null::int as v", after=f"from {ref('snake')}")
    changes |= models(numbered="select id() as id")
    job.write(changes | models(audited=files["models/audited.sql"] + " -- edited") | {"seeds/codes.csv": "a,b\n1,2\n"})
    run = check(job.write({"models/snake.py": "def model(dbt, session):\n    return session.sql('select 1')"}))
    errors = dict.fromkeys(["reader", "strict", "codes", "numbered"], "error")
    assert run.expect("failed", 1).statuses == {"parent": "success", "audited": "success", **errors}
    assert job.rows("select id()") == [(1,)]
    for said in (
        "`unknown column v`",
        "`eu`: `production builds it",
        "`after`: `it needs a new Python",
        "part not run",
    ):
        assert said in summary(job)


@pytest.mark.parametrize(
    ("pr", "production", "fix"),
    [
        ("feature/x", "store", "Give the pull request's number"),
        ("7__x", "store", "Give the pull request's number"),
        ("7", "", "DBT_RUNNER_PRODUCTION_STORE names no store"),
        ("7", "missing", "does not exist"),
        ("7", "triggers", "has no build on record"),
        ("7", ".", "lies in production's"),
    ],
)
def test_bad_input_is_refused_with_the_fix(job, pr, production, fix):
    check(job.new_project({}), pr=pr, DBT_RUNNER_PRODUCTION_STORE=production).expect("refused", 2)
    assert fix in summary(job) and not (job.folder / "ci").exists()


def test_a_developer_defers_to_productions_store(job, gcs):
    files = models(parent="select 1 as v", child=f"select v + 1 as v from {ref('parent')}")
    files["macros/names.sql"] = "{% macro generate_schema_name(name, node) %}{{ var('to', 'main') }}{% endmacro %}"
    job.new_project(files, TABLES).env["DBT_SELECT"] = "child"
    deferring = ["build", "--vars", "to: dev", "--defer", "--state", "gs://landing/store"]
    assert "no successful run" in job.run(*deferring).expect("refused", 2).finished["message"]
    job.run(DBT_RUNNER_STORE="gs://landing/store").expect("succeeded", 0)
    job.rows("update parent set v = 10")
    assert job.run(*deferring).expect("succeeded", 0).statuses == {"child": "success"}
    assert job.rows("from dev.child") == [(11,)]


@pytest.mark.thorough
def test_a_temporary_table_of_a_compilation_on_the_side_does_not_cover_productions(job):
    orders = "{{ config(materialized='incremental', unique_key='v') }} %s select * from rates"
    stage = "{%% do run_query('drop table if exists rates; create temp table rates as select %s as v') %%}"
    job.rows("create table rates as select 1 as v")
    job.new_project(models(orders=orders % ""), TABLES).run().expect("succeeded", 0)
    for value in (2, 3):
        check(job.write(models(orders=orders % (stage % value)))).expect("succeeded", 0)
    assert job.rows("from rates") == [(1,)]
