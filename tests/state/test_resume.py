"""A second attempt, on real dbt: each of these is a case that `dbt retry` gets wrong."""

import json
import shutil

import pytest

from tests.worker.tables import (
    APPEND,
    FILES,
    TABLES,
    counts,
    daily_batches,
    day,
    models,
    pending,
    ref,
    reused,
    source,
    sources,
    upload,
    values,
)


@pytest.fixture
def job(job):
    job.drop_trigger()
    job.rows("create table gate as select 'shut' as v")
    return job


def open_gate(job):
    job.rows("update gate set v = '1'")


def test_a_mended_model_goes_back_with_its_unit_tests_and_real_secrets_but_not_its_parent(job):
    unit_test = """unit_tests:
      - {name: copies, model: gated, given: [{input: "ref('first')", rows: [{v: 1}]}], expect: {rows: [{v: 1}]}}"""
    gate_hook = "{{ config(post_hook='select v::int from gate') }}"
    job.new_project(
        {
            "models/first.sql": "select 1 as v",
            "models/gated.sql": gate_hook + "select v from {{ ref('first') }}",
            "models/last.sql": "select '{{ var('DBT_ENV_SECRET_X') }}' as secret from {{ ref('gated') }}",
            "models/unit.yml": unit_test,
            "tests/passes.sql": "select * from {{ ref('first') }} where v < 0",
        }
    )
    job.env["DBT_VARS"] = "DBT_ENV_SECRET_X: hunter2"
    failed = job.run().expect("failed", 1)
    assert failed.statuses == {
        "first": "success",
        "t:passes": "pass",
        "u:copies": "pass",
        "gated": "error",
        "last": "skipped",
    }

    mended = job.write({"models/gated.sql": "select v from {{ ref('first') }}"})
    resumed = mended.run().expect("succeeded", 0)
    assert resumed.statuses == {"u:copies": "pass", "gated": "success", "last": "success"}
    assert reused(resumed) == {"first", "t:passes"}
    assert job.rows("select secret from last") == [("hunter2",)]
    assert not job.trigger.exists()


def test_a_retry_rebuilds_what_was_dropped_cleared_overwritten_or_dated_and_nothing_else(job):
    job.rows("create table cleared (id int); create table moving as select 1 as v")
    read = ["lucky", "dropped", "overwritten", "cleared", "dated"]
    job.new_project(
        models(
            lucky="select random() as v",
            slow="select v from moving",
            dropped="select 1 as v",
            overwritten="select '{{ var('day') }}' as v",
            cleared=APPEND + "select 1 as id",
            dated="select current_date as day",
            report=f"select overwritten.v from {', '.join(map(ref, read))}, gate where gate.v::int and day = today()",
        ),
        TABLES + "on-run-start: delete from cleared where id = 1",
    )
    job.env["DBT_VARS"] = "day: today"
    job.run(TZ="Pacific/Pago_Pago").expect("failed", 1)
    lucky = values(job, "lucky")
    job.run(DBT_RUNNER_TRIGGER=None, DBT_SELECT="overwritten", DBT_VARS="day: last_year").expect("succeeded", 0)
    job.rows("drop table dropped; update moving set v = 2")

    open_gate(job)
    assert reused(job.run(TZ="Pacific/Kiritimati").expect("succeeded", 0)) == {"lucky", "slow"}
    assert values(job, "report", "dropped", "cleared", "slow", "lucky") == ["today", 1, 1, 1, *lucky]


def test_a_mended_source_reaches_all_its_readers_but_nothing_is_appended_twice(job):
    job.rows("create table src as select -9 as id; create table words as select 'x' as v")
    watermark = "{% if is_incremental() %} where id > (select max(id) from {{ this }}) {% endif %}"
    job.new_project(
        sources("src")
        | models(
            stage=f"select id from {source('src')}",
            sibling=f"select id from {source('src')}",
            log=APPEND + f"select id from {ref('stage')}",
            newer=APPEND + f"select id from {ref('stage')} {watermark}",
            tested=f"select id from {ref('stage')}",
            child=f"select id from {ref('tested')}",
            copied="select v from words",
            cast_=f"select v::int from {ref('copied')}",
            apart="select 1 as v",
        )
        | {"tests/is_positive.sql": f"select * from {ref('tested')} where id < 0"},
        TABLES,
    )
    assert job.run().expect("failed", 1).statuses["child"] == "skipped"

    job.rows("update src set id = 10; update words set v = '1'")
    assert reused(job.run().expect("succeeded", 0)) == {"log", "apart"}
    assert values(job, "child", "sibling", "cast_") == [10, 10, 1]
    assert counts(job, "log", "newer") == [1, 2]


def test_uploads_a_failed_hook_and_a_code_fix_append_each_trigger_once(job):
    job.trigger.unlink()
    hook = "{{ config(post_hook=after_commit('insert into hooked select v::int from gate')) }}"
    job.rows("create table hooked (v int)")
    job.new_project(
        models(loads=APPEND + FILES, events=APPEND + hook + FILES, report=f"select typo from {ref('loads')}"), TABLES
    )
    for name in "ab":
        upload(job, name)
        job.run().expect("failed", 1)
    open_gate(job)
    mended = job.write(models(report=f"select count(*) from {ref('loads')}")).run().expect("succeeded", 0)
    assert reused(mended) == {"loads"}
    assert (counts(job, "loads", "events", "hooked"), values(job, "report"), pending(job)) == ([2, 2, 2], [2], [])


def test_reused_nodes_are_selected_never_deferred_and_seen_by_the_hooks(job):
    ends = "insert into ends select v::int, {{ schemas | list }}, {{ results | selectattr('node.resource_type', "
    ends += "'eq', 'model') | map(attribute='node.name') | sort }} from gate"
    job.new_project(
        models(
            a="select '{{ target.schema }}' as origin",
            b=f"select origin, {{{{ 'model.tiny.a' in selected_resources }}}} from {ref('a')}, late",
        ),
        f'{TABLES}on-run-start: select count(*) from early\non-run-end: "{ends}"',
    )
    profiles = (job.project / "profiles.yml").read_text()
    job.write({"profiles.yml": profiles.replace("threads: 2}", "threads: 2, schema: prod}")})
    job.rows("create schema prod; create table prod.a as select 'prod' as origin")
    no_start = job.run().expect("failed", 1)
    assert no_start.statuses == {}
    shutil.copytree(job.store / "runs" / no_start.finished["run_id"], job.folder / "state")

    job.write({"profiles.yml": profiles})
    job.rows("create table early (v int); create table ends (v int, schemas text[], nodes text[])")
    deferring = ["build", "--defer", "--favor-state", "--state", str(job.folder / "state")]
    assert job.run(*deferring).expect("failed", 1).statuses == {"a": "success", "b": "error"}
    job.rows("create table late as select 1 as v")
    end_failed = job.run(*deferring).expect("failed", 1)
    assert (end_failed.statuses, job.rows("from b")) == ({"b": "success"}, [("main", True)])
    assert end_failed.finished["failed"] == ["operation.tiny.tiny-on-run-end-0"]

    open_gate(job)
    last = job.run(*deferring).expect("succeeded", 0)
    assert (reused(last), job.rows("from ends")) == ({"a", "b"}, [(1, ["main"], ["a", "b"])])
    results = json.loads((job.store / "runs" / last.finished["run_id"] / "run_results.json").read_text())["results"]
    assert {"model.tiny.a", "model.tiny.b"} <= {each["unique_id"] for each in results if each["status"] == "success"}


def microbatch_project(job):
    """Six days of events, of which the second cannot be read."""
    job.rows(
        f"create table events as select (date '{day(6)}' + n::int)::timestamp + interval 12 hour as ts, "
        "if(n = 1, 'shut', '1') as v from range(6) days(n)"
    )
    job.new_project(
        models(
            stage="{{ config(event_time='ts') }} select * from events",
            daily=daily_batches(6) + "select ts, v::int as v, '{{ invocation_id }}' as built_by from " + ref("stage"),
        )
    )


def test_a_microbatch_full_refresh_resumes_with_only_its_missing_batch(job):
    microbatch_project(job)
    # No input differs between the attempts, so the finished batches have no reason to be built again.
    passing_fault = "if(v = '1' or '{{ env_var('CLOUD_RUN_TASK_ATTEMPT', '0') }}' = '1', '1', v)::int"
    job.write(models(daily=(job.project / "models/daily.sql").read_text().replace("v::int", passing_fault)))
    job.env["DBT_FULL_REFRESH"] = "yes"
    failed = job.run().expect("failed", 1)
    assert failed.statuses == {"stage": "success", "daily": "partial success"}
    assert "shut" in failed.events("node_finished")[-1]["message"]

    assert job.run(CLOUD_RUN_TASK_ATTEMPT=1).expect("succeeded", 0).statuses == {"daily": "success"}
    assert job.rows("select count(*) from daily group by built_by order by 1") == [(1,), (5,)]


def test_a_request_that_starts_afresh_takes_a_fresh_window_and_the_owed_batch(job):
    microbatch_project(job)
    (job.folder / "past").mkdir()
    (job.folder / "past/sitecustomize.py").write_text(
        "import time\nnow = time.time\ntime.time = lambda: now() - 172800"
    )
    job.run(PYTHONPATH=job.folder / "past").expect("failed", 1)
    assert counts(job, "daily") == [4]
    job.rows("update events set v = '1'")
    job.run().expect("succeeded", 0)
    assert job.rows("select count(distinct ts), count(*) from daily") == [(6, 6)]
