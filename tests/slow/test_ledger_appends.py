"""Blind appends and owed batches on real dbt, when tables and records are not as they were left."""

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
    source,
    sources,
    upload,
    values,
)


def test_rows_that_are_gone_are_added_again_and_a_table_that_shrank_needs_force(job):
    two = APPEND + "select * from range(2) r(id)"
    hook = "{{ config(post_hook=after_commit('insert into hooks select count(*) from gate')) }}"
    job.rows("create table hooks (n int); create table undone as select 9::bigint as id")
    job.new_project(models(dropped=two, emptied=two, undone=hook + two, hooked=hook + two, shrunk=two)).drop_trigger()
    job.run().expect("failed", 1)
    assert counts(job, "hooked", "undone", "hooks") == [2, 3, 0]

    job.rows("drop table dropped; truncate emptied; delete from undone where id < 9; delete from shrunk where id = 0")
    job.rows("create table gate (v int)")
    doubtful = job.run().expect("failed", 1)
    assert doubtful.finished["failed"] == ["model.tiny.shrunk"]
    assert "--force" in doubtful.transcript
    tables = ["dropped", "emptied", "undone", "hooked", "shrunk", "hooks"]
    assert counts(job, *tables) == [2, 2, 3, 2, 1, 2]

    job.run("build", "--force").expect("succeeded", 0)
    assert (counts(job, *tables), job.trigger.exists()) == ([2, 2, 3, 2, 1, 2], False)


def test_triggers_that_come_through_an_ancestor_are_appended_once(job):
    loads = APPEND + f"from {ref('listed')}"
    job.new_project(models(listed=FILES, loads=loads, report=f"select count(*) from {ref('loads')}, gate"), TABLES)
    upload(job, "a")
    job.run().expect("failed", 1)
    upload(job, "b", "c")
    job.rows("create table gate as select 1")
    run = job.run().expect("succeeded", 0)
    assert job.rows("select parse_filename(file, true) from loads order by 1") == [("a",), ("b",), ("c",)]
    assert (len(run.events("plan")), values(job, "report"), pending(job)) == (2, [3], [])


def test_a_batch_stays_owed_across_requests_and_a_damaged_record_is_never_green(job):
    job.rows(
        f"create table events as select '{day(4)}'::timestamp + to_days(n::int) as ts, if(n = 1, 'shut', '1') as v "
        "from range(5) days(n)"
    )
    job.new_project(sources("events") | models(daily=daily_batches(4) + f"select ts, v::int from {source('events')}"))
    for _ in range(2):
        job.run().expect("failed", 1)
    assert counts(job, "daily") == [4]

    job.rows("update events set v = '1'")
    (record,) = (job.store / "ledger").glob("*.json")
    whole = record.read_bytes()
    record.write_bytes(whole[:-20])
    for _ in range(2):
        assert "days may be missing" in job.run().expect("failed", 1).transcript

    record.write_bytes(whole)
    job.run().expect("succeeded", 0)
    assert job.rows("select count(distinct ts), count(*) from daily") == [(5, 5)]


def test_triggers_that_come_through_a_pre_hook_are_appended_once_when_the_run_is_split(job):
    hook = "{{ config(materialized='incremental', pre_hook='create or replace temp table arrived as {{ files() }}') }}"
    report = f"select count(*) from {ref('loads')}, {ref('hooked')}, gate"
    project = models(listed=FILES, loads=APPEND + f"from {ref('listed')}", hooked=hook + "from arrived", report=report)
    job.new_project(project | {"macros/files.sql": "{% macro files() %}" + FILES + "{% endmacro %}"}, TABLES)
    upload(job, "a")
    job.run().expect("failed", 1)
    upload(job, "b")
    job.rows("create table gate as select 1")
    job.run().expect("succeeded", 0)
    assert job.rows("select parse_filename(file, true) from hooked order by 1") == [("a",), ("b",)]


def test_a_full_refresh_between_attempts_neither_doubles_nor_loses_the_triggers_rows(job):
    report = f"select count(*) from {ref('loads')}, {ref('log')}, gate"
    loads = APPEND + f"from {ref('listed')}"
    job.new_project(models(listed=FILES, loads=loads, log=APPEND + "select 1 as id", report=report), TABLES)
    upload(job, "a")
    job.run().expect("failed", 1)
    job.run("build", "--select", "+loads", "log", "--full-refresh", DBT_RUNNER_TRIGGER="").expect("succeeded", 0)
    job.rows("create table gate as select 1")
    job.run().expect("succeeded", 0)
    assert counts(job, "loads", "log") == [1, 1]
