"""The runner spares, keeps or skips a node only if nothing else in the run counts on that node's running."""

import json

import pytest

from tests.worker.tables import APPEND, FILES, MERGES, TABLES, counts, models, ref, source, upload, values

pytestmark = pytest.mark.thorough

MARKED = (
    "{{ config(materialized='incremental', post_hook='update mark set id = (select max(id) from {{ this }})') }}"
    "select id from %s where id > (from mark)"
)
REWIND = """{% macro rewind(name) %}{% if execute and flags.FULL_REFRESH %}
update {{ name }} set id = {{ run_query('select min(id) - 1 from feed').rows[0][0] }}
{% endif %}{% endmacro %}
{% macro empty() %}{% if is_incremental() %}{% do adapter.truncate_relation(this) %}{% endif %}{% endmacro %}
{% macro prepare() %}{% if flags.FULL_REFRESH %}{% do run_query('update mark set id = -1') %}{% endif %}{% endmacro %}
"""
MOVES = "{% do run_query('update mark set id = (select max(id) from feed)') if execute %} "
LATEST = "from feed {{ 'where id > (select max(id) from main.top)' if is_incremental() }}"
CHOSEN = "{{ config(pre_hook=['update mark set id = -1'] if flags.FULL_REFRESH else []) }} "
RESET = "{% if execute and flags.FULL_REFRESH %}{% do run_query('update mark set id = -1') %}{% endif %} "


@pytest.fixture
def job(job):
    job.rows("create table feed as select range as id from range(9); create table mark as select -1 as id")
    return job


def start_hook(code):
    return f"{TABLES}on-run-start: {json.dumps(code)}"


@pytest.mark.parametrize(
    ("bodies", "settings", "select"),
    [
        ({"base": MARKED % "feed"}, start_hook("{{ rewind('mark') }}"), "top"),
        (
            {"base": MARKED % "feed"},
            start_hook("{% if not flags.FULL_REFRESH %}update mark set id = id{% endif %}"),
            "top",
        ),
        ({"first": RESET + "from feed", "base": MARKED % ref("first")}, TABLES, "first top"),
        ({"first": MERGES + "from feed", "base": MARKED % ref("first")}, TABLES, "first top"),
        ({"base": CHOSEN + "from feed, mark"}, TABLES, "top"),
        ({"base": "{{ config(pre_hook='{{ empty() }}') }}" + MERGES + LATEST}, TABLES, "top"),
    ],
    ids=["by an argument", "by leaving out", "by Jinja", "by a reload above", "by a config", "by the adapter"],
)
def test_a_full_refresh_that_would_spoil_a_spared_ancestor_is_refused(job, bodies, settings, select):
    job.new_project(models(**bodies, top=MERGES + "from " + ref("base")) | {"macros/m.sql": REWIND}, settings)
    run = job.run("build", "--full-refresh", DBT_SELECT=select).expect("refused", 2)
    assert "--exclude base" in run.finished["message"]


def test_a_step_and_a_value_named_like_the_flag_stop_no_full_refresh(job):
    first = "{% do run_query('select 1') if execute %} from feed where 'full_refresh' != ''"
    bodies = models(first=first, base=MARKED % ref("first"), top=MERGES + "from " + ref("base"))
    job.new_project(bodies | {"macros/m.sql": REWIND}, TABLES).env["DBT_RUNNER_BEFORE"] = "run-operation prepare"
    job.run("build", "--full-refresh", DBT_SELECT="top").expect("succeeded", 0)
    assert counts(job, "base", "top") == [9, 9]


@pytest.mark.parametrize(
    "bodies",
    [
        {
            "fresh": "{{ config(post_hook='update mark set id = (select max(id) from feed)') }}"
            "from feed where id > (from mark)"
        },
        {"fresh": "from feed where id > (from mark)", "events": APPEND + MOVES + "from " + ref("fresh")},
        {
            "fresh": "from feed where id > (select max(id) from main.mark)",
            "mark": MERGES + "from " + ref("fresh"),
        },
    ],
    ids=["a hook", "its own Jinja", "a model"],
)
def test_a_completed_run_key_moves_no_watermark_past_an_append(job, bodies):
    job.new_project(models(events=APPEND + "from " + ref("fresh")) | models(**bodies), TABLES)
    job.run(DBT_RUNNER_RUN_KEY="monday").expect("succeeded", 0)
    job.rows("insert into feed values (9)")
    job.run(DBT_RUNNER_RUN_KEY="monday").expect("refused", 2)
    job.run(DBT_RUNNER_RUN_KEY="tuesday").expect("succeeded", 0)
    assert counts(job, "events") == [10]


def test_a_source_that_the_flag_chooses_reaches_no_spared_ancestor(job):
    chosen = "{name: feed, identifier: \"{{ 'feed' if flags.FULL_REFRESH else 'mark' }}\"}"
    files = models(base=MERGES + "from " + source("feed"), top="from " + ref("base"))
    job.new_project(files | {"models/s.yml": f"sources: [{{name: raw, schema: main, tables: [{chosen}]}}]"}, TABLES)
    assert "--exclude base" in job.run("build", "--full-refresh", DBT_SELECT="top").expect("refused", 2).transcript


def test_a_var_that_a_start_hook_leaves_in_the_graph_cuts_no_ancestor(job):
    bodies = models(base="from feed where id >= {{ graph.get('first', 0) }}", top="from " + ref("base"))
    job.new_project(bodies, start_hook("{% do graph.update({'first': var('first', 0)}) %}")).env["DBT_SELECT"] = "top"
    job.run().expect("succeeded", 0)
    job.run("build", "--vars", "first: 8").expect("refused", 2)
    assert counts(job, "base") == [9]


@pytest.mark.parametrize(("config", "code", "rows"), [(MERGES, 0, 10), (APPEND, 1, 9)], ids=["merged", "appended"])
def test_the_end_of_a_retry_passes_over_no_rows_that_came_after_the_first_attempt(job, config, code, rows):
    hook = "{% if 'error' not in results | map(attribute='status') %}update mark set id = (select max(id) from feed)"
    bodies = models(events=config + "from feed where id > (from mark)", other="from gate")
    job.new_project(bodies, f"{TABLES}on-run-end: {json.dumps(hook + '{% endif %}')}").drop_trigger()
    job.run().expect("failed", 1)
    job.rows("insert into feed values (9); create table gate as select 1")
    assert (job.run().code, counts(job, "events")) == (code, [rows])
    assert values(job, "mark") == [-1 if code else 9]


@pytest.mark.parametrize(("config", "code"), [("", 0), (APPEND, 1)], ids=["a table", "an append"])
def test_a_retry_keeps_no_node_whose_hooks_its_start_hook_has_undone(job, config, code):
    job.rows("create table listed (id int)")
    bodies = models(
        first="{{ config(post_hook='insert into listed values (1)') }}" + config + "from feed", other="from gate"
    )
    job.new_project(bodies, start_hook("delete from listed")).drop_trigger()
    job.run().expect("failed", 1)
    job.rows("create table gate as select 1")
    assert (job.run().code, counts(job, "first", "listed")) == (code, [9, 1 - code])


@pytest.mark.parametrize("is_step", [True, False], ids=["a step", "a hook"])
def test_the_build_for_the_earlier_triggers_clears_no_rows_of_the_later_ones(job, is_step):
    job.rows("create table landing as select 'a.done' as name")
    bodies = models(
        listed=f"select name from landing where name in (select parse_filename(file) from ({FILES}))",
        loaded=APPEND + "from " + ref("listed"),
        top=f"from {ref('loaded')}, gate",
    )
    clear = {"macros/m.sql": "{% macro clear() %}{% do run_query('delete from landing') %}{% endmacro %}"}
    hook = "on-run-end: \"{{ 'delete from landing' if 'error' not in results | map(attribute='status') }}\""
    job.new_project(bodies | clear, TABLES + hook * (not is_step))
    job.env["DBT_RUNNER_AFTER"] = "run-operation clear" * is_step
    upload(job, "a")
    job.run().expect("failed", 1)
    job.rows("create table gate as select 1; insert into landing values ('b.done')")
    upload(job, "b")
    job.run().expect("succeeded", 0)
    assert (job.rows("from loaded order by 1"), counts(job, "landing")) == ([("a.done",), ("b.done",)], [0])


def test_no_build_for_the_earlier_triggers_lets_a_parent_clear_the_rows_of_the_later_ones(job):
    job.rows("create table landing as select 'a.done' as name")
    listed = f"select name from landing where name in (select parse_filename(file) from ({FILES}))"
    bodies = models(
        listed="{{ config(post_hook='delete from landing') }}" + listed,
        loaded=APPEND + "from " + ref("listed"),
        top=f"from {ref('loaded')}, gate",
    )
    upload(job.new_project(bodies, TABLES), "a")
    job.run().expect("failed", 1)
    job.rows("create table gate as select 1; insert into landing values ('b.done')")
    upload(job, "b")
    job.run().expect("refused", 2)
    job.run("build", "--force").expect("succeeded", 0)
    assert job.rows("from loaded order by 1") == [("a.done",), ("b.done",)]
