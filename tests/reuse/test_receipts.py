"""Rows that landed for a request are never sent again, and rows that did not are never taken as landed."""

import pytest

from tests.rig.processes import wait_for
from tests.worker.tables import (
    APPEND,
    FILES,
    TABLES,
    counts,
    models,
    ref,
    source,
    sources,
    upload,
    values,
)

GATE = "after_commit('select * from gate')"


def incremental(config, sql):
    return f"{{{{ config(materialized='incremental', {config}) }}}} {sql}"


def test_a_retry_runs_only_the_hooks_that_did_not_finish(job):
    tables = "src as select 1 id", "landing as select 1 id", "mark as select 0 id", "noted (id int)", "grown (id int)"
    job.rows("; ".join(f"create table {each}" for each in (*tables, "summed as select 1 id, 0 total")))
    note = "after_commit('insert into noted values (1)')"
    bodies = models(
        summed=incremental(
            f"unique_key='id', post_hook=[{note}, {GATE}]", "select id, total + 5 total from {{ this }}"
        ),
        moved=incremental(f"post_hook=[{GATE}, after_commit('delete from landing')]", "from landing"),
        marked=incremental(
            f"post_hook=[{GATE}, after_commit('update mark set id = 1')]", "from src where id > (from mark)"
        ),
        fresh_key=incremental(f"unique_key='k', post_hook={GATE}", "select uuid() as k"),
        at_least=incremental(
            f"post_hook={GATE}", "from src {{ 'where id >= (select max(id) from at_least)' if is_incremental() }}"
        ),
        rolled_back=incremental("post_hook='select * from gate'", "from src"),
        grown=incremental("pre_hook=before_begin('insert into grown values (0)')", "select 1 as id from gate"),
    )
    past = "{%% snapshot past %%}{{ config(unique_key='id', strategy='check', check_cols='all', "
    past += "hard_deletes='invalidate', post_hook=%s) }} from src{%% endsnapshot %%}"
    job.new_project(bodies | {"snapshots/s.sql": past % GATE}).drop_trigger()
    job.run().expect("failed", 1)
    job.rows("create table gate as select 1")
    job.run().expect("succeeded", 0)
    once = "moved", "marked", "fresh_key", "at_least", "rolled_back", "noted", "grown where id = 1"
    assert counts(job, *once, "past where dbt_valid_to is null", "landing") == [1] * 8 + [0]
    assert (job.rows("select total from summed"), values(job, "mark")) == ([(5,)], [1])


def test_hooks_are_finished_for_the_triggers_that_their_rows_served(job):
    job.rows("create table noted (file text)")
    hook = "post_hook=after_commit('insert into noted select file from ({{ files() }}), gate')"
    macro = {"macros/m.sql": "{% macro files() %}" + FILES + "{% endmacro %}"}
    job.new_project(models(events=incremental(hook, "{{ files() }}")) | macro)
    upload(job, "a")
    job.run().expect("failed", 1)
    job.rows("create table gate as select 1")
    upload(job, "b")
    job.run().expect("succeeded", 0)
    for table in ("events", "noted"):
        assert job.rows(f"select parse_filename(file, true) from {table} order by 1") == [("a",), ("b",)]


@pytest.mark.thorough
def test_a_hook_that_would_pass_over_new_rows_is_not_run(job):
    job.rows("create table landing as select 1 as id")
    job.new_project(
        models(moved=incremental(f"post_hook=[{GATE}, after_commit('delete from landing')]", "from landing"))
    )
    job.run().expect("failed", 1)
    job.rows("create table gate as select 1; insert into landing values (2)")
    assert "Do the hook's work by hand" in job.run().expect("failed", 1).transcript
    job.rows("delete from landing where id = 1")
    job.run("build", "--force").expect("succeeded", 0)
    assert job.rows("from moved order by 1") == [(1,), (2,)]


@pytest.mark.thorough
def test_a_run_key_with_another_value_of_a_variable_is_neither_skipped_nor_appended(job):
    job.new_project(models(events=APPEND + "select '{{ env_var('REGION') }}' as region")).env["DBT_RUNNER_RUN_KEY"] = (
        "k"
    )
    runs = [job.run(REGION=region, UNREAD=at) for at, region in enumerate(["eu", "eu", "us"])]
    assert ([run.code for run in runs], counts(job, "events")) == ([0, 0, 1], [1])


@pytest.mark.thorough
def test_an_ancestor_whose_key_is_new_each_time_is_not_run(job):
    job.new_project(models(keyed=incremental("unique_key='k'", "select uuid() as k"), top="from " + ref("keyed")))
    job.run().expect("succeeded", 0)
    assert "not safe to repeat" in job.run(DBT_SELECT="top").expect("failed", 1).transcript
    assert counts(job, "keyed") == [1]


@pytest.mark.thorough
@pytest.mark.parametrize("held", ["merge into", "select 'held'"], ids=["in its statement", "in its hook"])
def test_after_a_kill_bigquery_is_asked_how_the_job_ended(job, bigquery, held):
    hooks = "pre_hook='insert {{ this }} (id) values (0)', post_hook=\"select 'held'\""
    job.new_project(models(events=incremental(hooks, "select 1 as id"))).drop_trigger()
    job.env |= {"DBT_TARGET": "cloud", "DBT_RUNNER_LOCK_TTL": "10s"}
    bigquery.rows("create schema {dataset}")
    bigquery.rows("create table {dataset}.events as select 0 as id")
    bigquery.hold, killed = held, job.start()
    wait_for(lambda: bigquery.running)
    killed.process.kill()
    bigquery.hold = None
    job.run().expect("succeeded", 0)
    assert bigquery.rows("select count(*) from {dataset}.events where id = 1") == [("1",)]


@pytest.mark.thorough
def test_an_append_that_found_no_rows_runs_again_once_its_source_is_mended(job):
    job.rows("create table feed (id int); create table events as select 0 as id")
    job.new_project(models(events=APPEND + "from feed", top=f"from {ref('events')}, gate"), TABLES).drop_trigger()
    job.run().expect("failed", 1)
    job.rows("create table gate as select 1; insert into feed values (1)")
    job.run().expect("succeeded", 0)
    assert counts(job, "events") == [2]


@pytest.mark.thorough
def test_a_hook_that_goes_by_the_models_own_table_runs_before_the_next_statement(job):
    job.rows("create table src as select 1 as id; create table mark as select 0 as id")
    hook = "after_commit('update mark set id = (select max(id) from {{ this }}, gate)')"
    job.new_project(models(marked=incremental(f"post_hook={hook}", "from src where id > (from mark)")))
    job.run().expect("failed", 1)
    job.rows("create table gate as select 1; insert into src values (2)")
    job.run().expect("succeeded", 0)
    assert (job.rows("from marked order by 1"), values(job, "mark")) == ([(1,), (2,)], [2])


@pytest.mark.thorough
def test_another_jobs_run_does_not_stand_for_the_hooks_that_a_trigger_is_owed(job):
    job.rows("create table noted (file text)")
    hook = "post_hook=after_commit('insert into noted select file from ({{ files() }}), gate')"
    macro = {"macros/m.sql": "{% macro files() %}" + FILES + "{% endmacro %}"}
    job.new_project(models(events=incremental(hook, "{{ files() }}")) | macro)
    eu, us = (job.trigger.with_name(f"{region}.done") for region in ("eu", "us"))
    eu.touch(), us.touch()
    job.run(DBT_RUNNER_TRIGGER=eu).expect("failed", 1)
    job.rows("create table gate as select 1")
    for trigger in (us, eu):
        job.run(DBT_RUNNER_TRIGGER=trigger).expect("succeeded", 0)
    for table in ("events", "noted"):
        assert job.rows(f"select parse_filename(file, true) from {table} order by 1") == [("eu",), ("us",)]


@pytest.mark.thorough
def test_what_the_hooks_need_is_made_again_and_what_is_mended_is_run_again(job):
    job.rows("create table noted (n int); create table rates (rate int); create table mended as select 0 as id")
    staged = "pre_hook='create temp table batch as select 1 as id', "
    staged += "post_hook=after_commit('insert into noted select count(*) from batch, gate')"
    rated = f"unique_key='id', post_hook=['update {{{{ this }}}} set rate = (from rates)', {GATE}]"
    own = f"unique_key='id', incremental_strategy='own', post_hook={GATE}"
    strategy = "{%% macro get_incremental_own_sql(a) %%}update {{ a.target_relation }} set id = %d{%% endmacro %%}"
    bodies = models(
        staged=incremental(staged, "from batch"),
        rated=incremental(rated, "select 1 as id, 0 as rate"),
        mended=incremental(own, "select 1 as id"),
    )
    job.new_project(bodies | {"macros/m.sql": strategy % 1}).drop_trigger()
    job.run().expect("failed", 1)
    job.rows("create table gate as select 1; insert into rates values (7)")
    job.write({"macros/m.sql": strategy % 2}).run().expect("succeeded", 0)
    assert (values(job, "staged", "noted", "mended"), job.rows("from rated")) == ([1, 1, 2], [(1, 7)])


@pytest.mark.thorough
def test_a_project_hook_that_deletes_old_rows_puts_no_receipt_in_doubt(job):
    job.rows("create table events as select 1 as day from range(2)")
    bodies = models(events=APPEND + "select 2 as day", top=f"from {ref('events')}, gate")
    job.new_project(bodies, "on-run-end: delete from main.events where day < 2").drop_trigger()
    job.run().expect("failed", 1)
    job.rows("create table gate as select 1")
    job.run().expect("succeeded", 0)
    assert job.rows("from events") == [(2,)]


@pytest.mark.thorough
def test_a_watermark_in_another_table_takes_what_the_retrys_own_step_has_loaded(job):
    job.rows("create table src (id int); create table mark as select 0 id")
    move = "after_commit('update mark set id = (select max(id) from {{ this }})')"
    load = "{% macro load() %}{% do run_query('insert into src select count(*) + 1 from src') %}{% endmacro %}"
    bodies = models(
        marked=incremental(f"post_hook={move}", "from src where id > (from mark)"), below=f"from {ref('marked')}, gate"
    )
    job.new_project(bodies | {"macros/load.sql": load}, TABLES).drop_trigger()
    job.run(DBT_RUNNER_BEFORE="run-operation load").expect("failed", 1)
    job.rows("create table gate as select 1")
    job.run(DBT_RUNNER_BEFORE="run-operation load").expect("succeeded", 0)
    assert job.rows("from marked order by 1") == [(1,), (2,)]


@pytest.mark.thorough
def test_a_log_that_only_a_post_hook_reads_is_no_watermark(job):
    job.rows("create table src as select 1 id; create table noted (id int); create table gate as select 1")
    note = "after_commit('insert into noted select 1 from gate where 1 not in (from noted)')"
    job.new_project(models(events=incremental(f"post_hook={note}", "from src"))).drop_trigger()
    job.run().expect("succeeded", 0)
    job.rows("drop table gate")
    job.drop_trigger()
    job.run().expect("failed", 1)
    job.rows("create table gate as select 1; insert into src values (2)")
    job.run().expect("succeeded", 0)
    assert job.rows("from events") == [(1,), (1,)]


@pytest.mark.thorough
def test_fresher_selects_a_model_for_a_trigger_whose_rows_came_before_its_last_build(job):
    job.rows("create table src as select 1 id")
    events = incremental("", f"select file from ({FILES}), {source('src')}")
    job.new_project(models(events=events, below=f"from {ref('events')}") | sources("src"), TABLES)
    for name in "ab":
        upload(job, name)
        job.run(DBT_SELECT="source_status:fresher+").expect("succeeded", 0)
    assert counts(job, "events", "below") == [2, 2]


@pytest.mark.thorough
def test_a_run_key_that_comes_again_clears_no_rows_that_its_append_leaves(job):
    job.rows("create table queue as select 1 id")
    job.new_project(models(events=APPEND + "from queue"), "on-run-end: delete from queue")
    job.run(DBT_RUNNER_RUN_KEY="monday").expect("succeeded", 0)
    job.rows("insert into queue values (2)")
    job.run(DBT_RUNNER_RUN_KEY="monday").expect("refused", 2)
    job.run(DBT_RUNNER_RUN_KEY="late").expect("succeeded", 0)
    assert job.rows("from events order by 1") == [(1,), (2,)]


@pytest.mark.thorough
def test_a_retry_fills_again_the_scratch_table_that_a_later_node_reads(job):
    first = "{{ config(post_hook='create or replace table scratch as from {{ this }}') }} select 'eu' as region"
    job.new_project(models(first=first, second=f"-- {ref('first')}\nselect region from scratch, gate"), TABLES)
    job.run(DBT_RUNNER_RUN_KEY="k").expect("failed", 1)
    job.rows("update scratch set region = 'us'; create table gate as select 1")
    job.run(DBT_RUNNER_RUN_KEY="k").expect("succeeded", 0)
    assert values(job, "second") == ["eu"]


@pytest.mark.thorough
def test_a_hook_is_not_finished_with_another_days_vars(job):
    job.rows("create table done (day int)")
    note = """after_commit("insert into done values ({{ var('day') }})")"""
    job.new_project(models(events=incremental(f"post_hook=[{GATE}, {note}]", "select 1 as id"))).drop_trigger()
    job.run(DBT_VARS="day: 1").expect("failed", 1)
    job.rows("create table gate as select 1")
    assert "with the earlier values" in job.run(DBT_VARS="day: 2").expect("failed", 1).transcript
    job.run(DBT_VARS="day: 1").expect("succeeded", 0)
    assert (counts(job, "events"), values(job, "done")) == ([1], [1])


@pytest.mark.thorough
@pytest.mark.parametrize(("then", "ending"), [(1, ("succeeded", 0)), (2, ("failed", 1))], ids=["the same", "others"])
def test_a_retry_on_bigquery_tells_reloaded_rows_of_the_same_size_apart(job, bigquery, then, ending):
    load = "create or replace table {{ target.schema }}.landing as select id from {{ target.schema }}.inbox"
    bodies = models(
        events=APPEND + "select id from {{ target.schema }}.landing",
        top=f"select id from {ref('events')}, {{{{ target.schema }}}}.gate",
    )
    job.new_project(bodies, f'{TABLES}on-run-start: "{load}"').drop_trigger()
    job.env["DBT_TARGET"] = "cloud"
    bigquery.rows("create schema {dataset}")
    bigquery.rows("create table {dataset}.inbox as select 1 as id")
    job.run().expect("failed", 1)
    bigquery.rows(f"create or replace table {{dataset}}.inbox as select {then} as id")
    bigquery.rows("create table {dataset}.gate as select 1 as one")
    run = job.run().expect(*ending)
    assert ("loaded other rows" in run.transcript) == (then == 2)
    assert bigquery.rows("select id from {dataset}.events") == [("1",)]


@pytest.mark.thorough
def test_the_jinja_of_an_append_that_has_landed_drains_nothing_in_the_retry(job):
    job.rows("create table queue as select 1 id")
    take = "{% do run_query('create or replace table taken as from queue; delete from queue') if execute %}"
    blind = incremental("meta={'dbt_runner': {'safe_to_repeat': false}}", take + "from taken")
    job.new_project(models(events=blind, top=f"from {ref('events')}, gate"), TABLES)
    job.run(DBT_RUNNER_RUN_KEY="monday").expect("failed", 1)
    job.rows("insert into queue values (2); create table gate as select 1")
    job.run(DBT_RUNNER_RUN_KEY="monday").expect("succeeded", 0)
    job.run(DBT_RUNNER_RUN_KEY="tuesday").expect("succeeded", 0)
    assert job.rows("from events order by 1") == [(1,), (2,)]


@pytest.mark.thorough
def test_each_of_two_feeds_has_a_model_that_goes_by_the_list_selected_for_its_trigger(job):
    job.rows("create table src as select 1 id")
    job.new_project(models(events=incremental("", f"select file from ({FILES}), {source('src')}")) | sources("src"))
    for name in "ab":
        (trigger := job.trigger.with_name(f"{name}.done")).touch()
        job.run(DBT_SELECT="source_status:fresher+", DBT_RUNNER_TRIGGER=trigger).expect("succeeded", 0)
    assert counts(job, "events") == [2]


@pytest.mark.thorough
def test_an_upload_is_not_appended_again_after_the_trigger_is_narrowed(job):
    job.new_project(models(events=APPEND + FILES, last=f"from {ref('events')}, gate")).env["DBT_SELECT"] = "+last"
    upload(job, "a")
    job.run(DBT_RUNNER_TRIGGER=f"{job.trigger.parent}/").expect("failed", 1)
    job.rows("create table gate as select 1")
    upload(job, "b")
    job.run().expect("succeeded", 0)
    assert job.rows("select parse_filename(file, true) from events order by 1") == [("a",), ("b",)]


@pytest.mark.thorough
def test_an_earlier_jobs_request_is_appended_once_for_each_marker_however_the_trigger_is_spelled(job):
    job.new_project(models(first="select 1", events=APPEND + "select 1 as id", last=f"from {ref('events')}, gate"))
    eu, us = (job.trigger.parent / f"{name}.done" for name in ("eu", "us"))
    job.run(DBT_SELECT="first", DBT_RUNNER_NEXT_TRIGGER=f'["{eu}", "{us}"]').expect("succeeded", 0)
    job.run(DBT_SELECT="+last", DBT_RUNNER_TRIGGER=job.trigger.parent / "e*.done").expect("failed", 1)
    job.rows("create table gate as select 1")
    for marker, rows in ((eu, 1), (us, 2)):
        job.run(DBT_SELECT="+last", DBT_RUNNER_TRIGGER=marker).expect("succeeded", 0)
        assert counts(job, "events") == [rows]
