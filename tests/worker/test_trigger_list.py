"""A run without the triggers builds nothing unnamed that goes by their list."""

import json

import pytest

from tests.planning.top_job import LIMITED, SNAPSHOT, start_hooks, with_top_job
from tests.worker.tables import APPEND, FILES, TABLES, counts, models, ref


@pytest.fixture
def job(job):
    return with_top_job(job)


def test_a_run_with_no_triggers_empties_no_ancestor_that_reads_their_list(job):
    job.new_project(models(files=FILES, top="from " + ref("files"), other="from " + ref("files")), TABLES)
    job.drop_trigger()
    job.run().expect("succeeded", 0)
    job.run("build", "--select", "other").expect("failed", 1)
    assert counts(job, "files") == [1]


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("files", "settings"),
    [
        (models(base=FILES), ""),
        (models(base="from listed"), "on-run-start: " + json.dumps("create or replace table listed as " + FILES)),
        ({"snapshots/s.sql": SNAPSHOT.replace(LIMITED, FILES + ", 1 as id")}, ""),
    ],
    ids=["table", "start hook", "snapshot"],
)
def test_the_next_job_rebuilds_nothing_from_its_marker_that_was_built_from_uploads(job, files, settings):
    marker = job.trigger.with_name("next.done")
    job.new_project(files | models(top="from " + ref("base")), TABLES + settings).drop_trigger()
    job.env["DBT_RUNNER_DEPLOYED"] = ""
    job.run(DBT_SELECT="base", DBT_RUNNER_NEXT_TRIGGER=marker).expect("succeeded", 0)
    job.run(DBT_RUNNER_TRIGGER=marker).expect("failed", 1)
    job.run(DBT_RUNNER_TRIGGER=marker, DBT_RUNNER_UPSTREAM_STOP="base").expect("succeeded", 0)
    assert job.rows("select file from top") == [(str(job.trigger),)]


@pytest.mark.thorough
def test_a_job_with_no_triggers_takes_no_reader_of_their_list_for_modified(job):
    job.new_project(models(files=FILES, top="from " + ref("files")), TABLES).drop_trigger()
    job.run().expect("succeeded", 0)
    other = {"DBT_SELECT": "state:modified+", "DBT_RUNNER_TRIGGER": "", "DBT_RUNNER_DEPLOYED": ""}
    assert job.run(**other).expect("succeeded", 0).statuses == {}
    assert counts(job, "files", "top") == [1, 1]


@pytest.mark.thorough
def test_only_what_a_hook_fills_from_the_triggers_needs_them(job):
    job.rows("create table audit (file text)")
    start = json.dumps(f"create table if not exists blocked (id int); insert into audit {FILES}")
    staged = "{{ config(pre_hook='create or replace table listed as {{ files() }}') }} from listed"
    bodies = models(base="from feed where id not in (from blocked)", staged=staged, other="from " + ref("base"))
    bodies |= {"macros/m.sql": "{% macro files() %}" + FILES + "{% endmacro %}"}
    job.new_project(bodies | models(top=f"from {ref('staged')}, {ref('base')}"), f"{TABLES}on-run-start: {start}")
    job.drop_trigger()
    job.run().expect("succeeded", 0)
    job.rows("delete from feed where id >= 5")
    run = job.run("build", "--select", "other top").expect("failed", 1)
    assert (run.statuses["staged"], counts(job, "other", "staged")) == ("error", [5, 1])


@pytest.mark.thorough
def test_a_table_that_a_hook_only_loads_from_the_triggers_needs_none(job):
    job.rows("create table raw (id int)")
    hook = json.dumps(f"insert into raw select id from feed_2, ({FILES})")
    bodies = models(base="select id, now() from raw", top="from " + ref("base"), other="from " + ref("base"))
    job.new_project(bodies, f"{TABLES}on-run-start: {hook}").drop_trigger()
    job.run().expect("succeeded", 0)
    job.run("build", "--select", "other").expect("succeeded", 0)
    assert counts(job, "other") == [2]


@pytest.mark.thorough
def test_a_run_with_no_triggers_empties_no_ancestor_that_has_their_list_in_its_yaml(job):
    listed = {"name": "files", "config": {"meta": {"list": "{{ env_var('DBT_RUN_TRIGGERS') }}"}}}
    files = "select unnest({{ fromjson(model.config.meta.list) if execute }}::text[])"
    project = models(files=files, top="from " + ref("files")) | {"models/s.yml": json.dumps({"models": [listed]})}
    job.new_project(project, TABLES).env["DBT_RUNNER_DEPLOYED"] = ""
    job.drop_trigger()
    job.run().expect("succeeded", 0)
    job.run(DBT_RUNNER_TRIGGER="").expect("failed", 1)
    assert counts(job, "files") == [1]


MERGES = "{{ config(materialized='incremental', unique_key='file') }} "
LISTS = "create or replace table listed as " + FILES
OPAQUE = LISTS + " where not exists (from glob('nothing'))"
LOOPS = "{% for _ in fromjson(env_var('DBT_RUN_TRIGGERS')) %} insert into feed_2 values (1, now()); {% endfor %}"


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("files", "settings"),
    [
        (models(base=MERGES + "{{ config(pre_hook='{{ \"truncate base\" if is_incremental() }}') }}" + FILES), ""),
        (models(base=MERGES + "{{ config(post_hook='delete from feed') }}" + FILES), ""),
        (models(base=MERGES + FILES), ""),
        (models(base="from staged"), start_hooks(LISTS, "create or replace table staged as from listed")),
        (models(base="from feed_2"), start_hooks("delete from feed_2", LOOPS)),
        (models(base=f"{{{{ config(pre_hook={json.dumps(OPAQUE)}) }}}} from listed"), ""),
        (models(base="from files()"), start_hooks("create or replace function files() as table " + FILES)),
        (
            {
                "models/base.py": "import json, os\ndef model(dbt, session):\n"
                "    return session.sql(f\"from range({len(json.loads(os.environ['DBT_RUN_TRIGGERS']))})\")"
            },
            "",
        ),
    ],
    ids=["emptied first", "draining", "a merge", "two hooks", "a loop", "an opaque hook", "a function", "Python"],
)
def test_an_override_builds_nothing_unnamed_without_the_list_that_it_needs(job, files, settings):
    job.new_project(files | models(top="from " + ref("base")), TABLES + settings).drop_trigger()
    job.env |= {"DBT_SELECT": "base top", "DBT_RUNNER_DEPLOYED": ""}
    job.run().expect("succeeded", 0)
    job.rows("insert into feed values (100, now())")
    run = job.run("build", "--select", "top").expect("failed", 1)
    assert "a list without the triggers" in run.transcript
    assert (counts(job, "base"), job.rows("select count(*) from feed where id = 100")) == ([1], [(1,)])


@pytest.mark.thorough
def test_a_load_that_first_deletes_its_own_files_rows_leaves_a_history_that_needs_no_list(job):
    job.rows("create table history as select 'old' as file; create table files as select 'none' as file")
    load = "delete from history where file = '{{ f }}'; insert into history from files where file = '{{ f }}';"
    hook = "{% for f in fromjson(env_var('DBT_RUN_TRIGGERS')) %}" + load + "{% endfor %}"
    job.new_project(models(base="from history, feed_2", top="from " + ref("base")), TABLES + start_hooks(hook))
    job.drop_trigger()
    job.run().expect("succeeded", 0)
    job.rows("insert into feed_2 values (7, now())")
    job.run(DBT_RUNNER_TRIGGER="").expect("succeeded", 0)
    assert counts(job, "top") == [3]


@pytest.mark.thorough
def test_no_full_refresh_loads_an_upload_that_the_job_would_append_again(job):
    events = APPEND + "from feed {{ 'where id = (select max(id) from feed)' if is_incremental() }}"
    job.new_project(models(events=events, top="from " + ref("events")), TABLES).drop_trigger()
    job.env |= {"DBT_SELECT": "events+", "DBT_RUNNER_DEPLOYED": ""}
    job.run().expect("succeeded", 0)
    job.rows("insert into feed values (90, now())")
    job.drop_trigger()
    refresh = "build", "--select", "events", "--full-refresh"
    assert "pending trigger" in job.run(*refresh).expect("refused", 2).finished["message"]
    record = json.dumps({"select": "events+", "trigger": str(job.trigger)})
    job.run(*refresh, DBT_RUNNER_TRIGGER="", DBT_RUNNER_DEPLOYED=record).expect("refused", 2)
    job.run().expect("succeeded", 0)
    assert counts(job, "events") == [91]
    job.run(*refresh).expect("succeeded", 0)


@pytest.mark.thorough
def test_an_override_appends_beside_a_pending_upload_only_where_its_values_reach(job):
    keyed = "{{ config(materialized='incremental', unique_key='k') }} select uuid() as k"
    other = "select {{ var('other', 0) }} as n -- {{ flags.EVENT_TIME_START }}"
    bodies = models(events=APPEND + "select {{ var('day', 0) }} as n", keyed=keyed, other=other)
    job.new_project(bodies, TABLES).drop_trigger()
    job.env |= {"DBT_SELECT": "fqn:*", "DBT_RUNNER_DEPLOYED": ""}
    job.run().expect("succeeded", 0)
    job.write(models(new=APPEND + "select 1 as n")).drop_trigger()
    record = json.dumps({"select": "fqn:*", "trigger": str(job.trigger)})
    for override in (
        "-s events",
        "-s keyed",
        "-s new",
        "-s new --full-refresh",
        '-s events other --vars {"other":1}',
        "-s events other --event-time-start 2026-01-01 --event-time-end 2026-01-02",
    ):
        assert "pending trigger" in job.run("build", *override.split(" ")).expect("refused", 2).finished["message"]
    job.run(DBT_RUNNER_TRIGGER="", DBT_RUNNER_DEPLOYED=record).expect("refused", 2)
    job.run("build", "-s", "events", "--vars", "day: 1").expect("succeeded", 0)
    job.run().expect("succeeded", 0)
    assert counts(job, "events", "keyed", "new") == [3, 2, 1]


@pytest.mark.thorough
def test_an_override_appends_beside_a_pending_upload_what_is_not_the_jobs_or_is_loaded_otherwise(job):
    audit = "create or replace table audit as select '{{ var('reason', '') }}'"
    load = "create or replace table landing as select {{ var('day', 0) }} as n"
    noted = APPEND + "select n, '{{ env_var('DBT_RUN_TRIGGERS', '') }}' as files from landing"
    job.new_project(models(events=noted, apart=APPEND + "select 1 as n"), TABLES + start_hooks(audit, load))
    job.env |= {"DBT_SELECT": "fqn:*", "DBT_EXCLUDE": "apart", "DBT_RUNNER_DEPLOYED": ""}
    # Its receipts do not show that it is the job's.
    job.run("build", "-s", "events").expect("succeeded", 0)
    job.drop_trigger()
    for values in ("{}", "reason: ticket"):
        run = job.run("build", "-s", "events", "--vars", values).expect("refused", 2)
        assert "pending trigger" in run.finished["message"]
    job.run("build", "-s", "events", "--vars", "day: 1").expect("succeeded", 0)
    job.run("build", "-s", "apart", "--exclude", "events").expect("succeeded", 0)
    assert counts(job, "events", "apart") == [2, 1]


@pytest.mark.thorough
def test_an_override_appends_beside_a_pending_upload_what_its_own_step_or_function_gives(job):
    load = "{% macro load(n) %}{% do run_query('create or replace table landing(n) as select ' ~ n) %}{% endmacro %}"
    files = models(events=APPEND + "select n + load_day() as n from landing") | {"macros/m.sql": load}
    job.new_project(files, start_hooks("create or replace macro load_day() as {{ var('day', 0) }}")).drop_trigger()
    job.env |= {"DBT_SELECT": "events", "DBT_RUNNER_DEPLOYED": ""}
    job.env["DBT_RUNNER_BEFORE"] = "run-operation load --args '{n: 1}'"
    job.run("build", "--before", "run-operation load --args '{n: 2}'").expect("succeeded", 0)
    job.run("build", "-s", "events+", "--before", "run-operation load --args 'n: 1'").expect("refused", 2)
    job.run("build", "--vars", "day: 10").expect("succeeded", 0)
    job.run().expect("succeeded", 0)
    assert job.rows("from events order by n") == [(1,), (2,), (11,)]


@pytest.mark.thorough
def test_an_override_does_not_append_again_what_a_failed_job_has_served(job):
    check = {"tests/check.sql": f"from {ref('events')}"}
    job.new_project(models(events=APPEND + "select 1 as n") | check, TABLES).drop_trigger()
    job.env |= {"DBT_SELECT": "events", "DBT_RUNNER_DEPLOYED": ""}
    job.run().expect("failed", 1)
    assert "pending trigger" in job.run("build", "--exclude", "check").expect("refused", 2).finished["message"]
    assert counts(job, "events") == [1]


@pytest.mark.thorough
def test_a_computed_variable_above_an_append_does_not_make_it_append_again_after_a_full_refresh(job):
    base = "{% set name = 'BON' ~ 'US' %} select {{ env_var(name, 1) }} as n"
    bodies = models(base=base, events=APPEND + "from " + ref("base"), top=f"from {ref('events')}, gate")
    job.new_project(bodies, TABLES).drop_trigger()
    job.env |= {"DBT_SELECT": "events+", "DBT_RUNNER_DEPLOYED": ""}
    job.run().expect("failed", 1)
    job.run("build", "--select", "events", "--full-refresh").expect("succeeded", 0)
    job.rows("create table gate as select 1")
    job.run().expect("succeeded", 0)
    assert counts(job, "events") == [1]


@pytest.mark.thorough
def test_a_log_that_only_a_post_hook_reads_is_no_watermark_of_an_append_with_a_pre_hook(job):
    log = "insert into log select 1 from gate where 1 not in (from log)"
    hooks = f"{{{{ config(pre_hook='select 1', post_hook=after_commit('{log}')) }}}}"
    job.new_project(models(events=APPEND + hooks + " select id from feed"), TABLES).drop_trigger()
    job.env |= {"DBT_SELECT": "events", "DBT_RUNNER_DEPLOYED": ""}
    job.rows("create table log (n int)")
    job.run().expect("failed", 1)
    job.rows("create table gate as select 1; insert into feed values (90, now())")
    job.run().expect("succeeded", 0)
    assert counts(job, "events", "log") == [90, 1]


def test_the_receipts_of_one_duckdb_file_do_not_pass_for_those_of_another_with_its_name(job):
    job.new_project(models(top=APPEND + "select 1 as n")).run().expect("succeeded", 0)
    (other := job.project / "other").mkdir()
    job.env["DBT_DUCKDB_PATH"] = other / "warehouse.duckdb"
    assert "another database file" in job.run().expect("refused", 2).finished["message"]
    job.run("build", "--force", "--reuse", "none").expect("succeeded", 0)
    job.run(DBT_DUCKDB_PATH="~/../other/warehouse.duckdb", HOME=other).expect("succeeded", 0)


def test_a_relative_duckdb_path_is_another_file_in_another_checkout_unless_the_store_moved_with_it(job):
    job.new_project(models(top=APPEND + "select 1 as n"))
    first, second, moved = (job.folder / name for name in ("first", "second", "moved"))

    def run(checkout, store):
        job.folder = checkout
        checkout.mkdir(exist_ok=True)
        return job.run(DBT_DUCKDB_PATH="warehouse.duckdb", DBT_RUNNER_STORE=store / "store")

    run(first, first).expect("succeeded", 0)
    assert "another database file" in run(second, first).expect("refused", 2).finished["message"]
    run(first.rename(moved), moved).expect("succeeded", 0)
