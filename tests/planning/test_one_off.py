"""A run with one-off vars or a backfill's window changes only what it names."""

import json
import shutil

import pytest

from runner.planning.one_off import vars_read
from runner.records import Built, Recipe, TableRecord
from tests.planning.top_job import DEV, LIMITED, SNAPSHOT, start_hooks, with_top_job
from tests.worker.tables import APPEND, TABLES, counts, daily_batches, day, models, ref, source, sources


@pytest.fixture
def job(job):
    return with_top_job(job)


APART = """{{ config(post_hook="insert into main.audit values (0)") }}
with direct as (select 'most' as word) select word, {{ var(\n'other', 1) }} from direct"""
LAGS = "{{ config(freshness={'build_after': {'count': 24, 'period': 'hour'}}) }} "
WITH_VARIABLE = {"MOST": 90, "DBT_RUNNER_DEPLOYED": json.dumps({"select": "top", "variables": {"MOST": "90"}})}
ONE_OFF = "build", "--vars", "most: 2"


@pytest.mark.parametrize(
    ("code", "read"),
    [
        ("{{ var('day') }} {{ var(\"other\", 1) }}", {"day"}),
        ("{{ var.has_var('day') }}", {"day"}),
        ("date_trunc('day', ts) {{ env_var('day') }} {# var('day') #} var_pop(x)", set()),
        ("{{ var('d' ~ 'ay') }}", {"day", "region"}),
        ("frame.groupby('day').var(ddof=0)", set()),
        ("{% set get = var %}", {"day", "region"}),
        ("{{ first_day(var) }}", {"day", "region"}),
        ("{{ invocation_args_dict.get('vars') }}", {"day", "region"}),
    ],
)
def test_which_vars_some_code_reads(code, read):
    assert vars_read(code, ["day", "region"]) == read


def test_one_off_vars_rewrite_no_table_that_was_not_named(job):
    readers = models(
        direct=LIMITED,
        by_macro="{{\n\tlimited()\n}}",
        inlined="{{ config(materialized='ephemeral') }} " + LIMITED,
        by_ephemeral="from " + ref("inlined"),
        by_hook="from feed",
        by_yaml="from feed",
        by_source="from " + source("feed"),
        below="from " + ref("direct"),
    )
    names = [name.removeprefix("models/").removesuffix(".sql") for name in readers if "inlined" not in name]
    project = {
        "macros/m.sql": f"{{% macro limited() %}}{LIMITED}{{% endmacro %}}",
        "models/s.yml": """
models: [{name: by_yaml, config: {meta: {most: "{{ var('most', 90) }}"}}}]
sources: [{name: raw, schema: main, tables: [{name: feed, identifier: "{{ 'feed_2' if var('most', 0) else 'feed' }}"}]}]
""",
    }
    settings = """
models:
  +materialized: table
  tiny: {by_hook: {+post-hook: "delete from {{ this }} where id >= {{ var('most', 90) }}"}}
on-run-start: "insert into main.audit values ({{ var('most', 90) }})"
"""
    top = " ".join(f"-- {ref(name)}" for name in [*names, "apart"]) + f"\n{LIMITED}"
    job.new_project(readers | project | models(apart=APART, top=top), settings).drop_trigger()
    job.rows("create table direct as from feed; create table audit (most int)")
    job.run().expect("succeeded", 0)
    job.drop_trigger()
    advice = job.run(*ONE_OFF).expect("refused", 2).finished["message"].rpartition("--exclude ")[2].split()
    assert advice == sorted(names)
    job.run(*ONE_OFF, "--exclude", *advice).expect("succeeded", 0)
    assert (counts(job, "top", *names), job.trigger.exists()) == ([2, *[90] * len(names)], True)


def test_a_missing_table_is_built_with_them_unless_it_would_keep_their_mark(job):
    job.new_project({"snapshots/s.sql": SNAPSHOT} | models(top="from " + ref("base")), TABLES)
    job.run(*ONE_OFF).expect("refused", 2)
    job.write({"snapshots/s.sql": ""} | models(base=LIMITED)).run(*ONE_OFF).expect("succeeded", 0)
    assert counts(job, "base", "top") == [2, 2]


def test_the_job_takes_on_no_batch_that_a_backfill_left_undone(job):
    job.rows(f"insert into feed values (-1, '{day(5)}')")
    body = daily_batches(1) + "select ts, if(id < 0, error('unreadable'), id) as id from " + source("feed")
    job.new_project(sources("feed") | models(top=body), TABLES).run().expect("succeeded", 0)
    job.run("build", "--event-time-start", day(5), "--event-time-end", day(4)).expect("failed", 1)
    job.run().expect("succeeded", 0)


@pytest.mark.parametrize(
    ("hook", "base"),
    [
        ("create or replace macro most() as %s", "from feed where id < most()"),
        ("create or replace table p as select %s as most", "from feed where id < (from over_p)"),
        ("insert into {{ 'p' ~ '' }} select %s", "from feed where id < (select min(most) from over_p)"),
        (
            "{% do run_query('update p set most = ' ~ var('most', 90)) if execute %} -- %s",
            "from feed where id < (from p)",
        ),
        ("select 1", "from feed where id < {{ context['v' ~ 'ar']('most', 90) }} -- %s"),
    ],
)
def test_what_only_the_run_shows_to_be_reached_fails_before_it_is_written(job, hook, base):
    job.rows("create table p as select 90 as most; create view over_p as from p; create table base as from feed")
    settings = f"{TABLES}on-run-start: " + json.dumps(hook.replace("%s", "{{ var('most', 90) }}"))
    run = job.new_project(models(base=base, top="from " + ref("base")), settings).run(*ONE_OFF).expect("failed", 1)
    assert ("rebuild it with one-off values" in run.transcript, counts(job, "base")) == (True, [90])


def test_a_window_reaches_no_ancestor_through_a_start_hook(job):
    hook = "update p set most = {{ 2 if flags.EVENT_TIME_START else 90 }}"
    job.rows("create table p as select 90 as most; create table base as from feed")
    bodies = models(base="from feed where id < (from p)", top=daily_batches(3) + "from " + ref("base"))
    window = "--event-time-start", day(2), "--event-time-end", day(1)
    job.new_project(bodies, f"{TABLES}on-run-start: {hook}").run("build", *window).expect("failed", 1)
    assert counts(job, "base") == [90]


@pytest.mark.thorough
def test_a_backfill_does_not_hide_new_rows_from_the_job(job):
    fact = "{{ config(materialized='incremental', unique_key='id') }} " + LIMITED.replace("feed", source("feed"), 1)
    job.new_project(sources("feed") | models(fact=fact), TABLES)
    job.env |= {"DBT_SELECT": "source_status:fresher+", "DBT_RUNNER_DEPLOYED": ""}
    job.run(*ONE_OFF, "--select", "fact").expect("succeeded", 0)
    job.run().expect("succeeded", 0)
    assert counts(job, "fact") == [90]
    job.run(*ONE_OFF, "--select", "fact").expect("succeeded", 0)
    assert job.run().expect("succeeded", 0).statuses == {}


def test_a_retry_does_not_cut_an_ancestor_that_was_filled_meanwhile(job):
    job.new_project(models(base=LIMITED, top=f"from {ref('base')}, later"), TABLES).env["DBT_RUNNER_RUN_KEY"] = "k"
    job.run(*ONE_OFF).expect("failed", 1)
    job.rows("create table later as select 1; create or replace table base as from feed")
    job.run(*ONE_OFF).expect("refused", 2)


def test_build_after_keeps_nothing_that_one_off_vars_built(job):
    lags = f"{LAGS}from {ref('base')}"
    job.new_project(models(base=LIMITED, middle=lags, top="from " + ref("middle")), TABLES)
    job.run(*ONE_OFF, "--select", "+top").expect("succeeded", 0)
    job.run().expect("succeeded", 0)
    assert counts(job, "top") == [90]


@pytest.mark.parametrize(
    ("stamp", "is_dirty", "is_sample"),
    [("now", False, True), ("then", True, False), ("", True, True), (None, True, True)],
)
def test_a_sample_is_one_until_something_else_is_seen_to_have_written_it(stamp, is_dirty, is_sample):
    built = None if stamp is None else Built(recipe=Recipe(*"1234567"), stamp=stamp)
    assert TableRecord(built, is_dirty, is_sample=True).is_still_sample("now", "") == is_sample


@pytest.mark.parametrize(("content", "is_sample"), [("none", True), ("more", False)])
def test_a_new_label_moves_a_samples_stamp_and_leaves_it_a_sample(content, is_sample):
    built = Built(recipe=Recipe(*"1234567"), stamp="then", content="none")
    assert TableRecord(built, is_sample=True).is_still_sample("now", content) == is_sample


def test_a_jobs_own_vars_reach_its_ancestors(job):
    job.new_project(models(base=LIMITED, top="from " + ref("base")), TABLES).rows("create table base as from feed")
    own = json.dumps({"select": "top", "vars": {"most": 2}})
    job.run(DBT_VARS="most: 2", DBT_RUNNER_DEPLOYED=own).expect("succeeded", 0)
    assert counts(job, "base") == [2]


@pytest.mark.parametrize(("select", "code"), [("top", 2), ("+top", 0), ("by_jinja", 0), ("column", 2), ("latest", 2)])
def test_a_window_that_nothing_named_reads_is_refused(job, select, code):
    bodies = models(
        batches=daily_batches(3) + "from " + source("feed"),
        top="from " + ref("batches"),
        column="select 1 as event_time_start",
        latest="{{ config(materialized='view', incremental_strategy='microbatch') }} select 1",
        by_jinja="select '{{ invocation_args_dict.event_time_start }}' as since",
    )
    window = "--event-time-start", day(2), "--event-time-end", day(1)
    run = job.new_project(sources("feed") | bodies, TABLES).run("plan", *window, DBT_SELECT=select)
    assert (run.code, "would backfill nothing" in run.stderr) == (code, bool(code))


@pytest.mark.thorough
def test_a_one_off_variable_rewrites_no_table_that_was_not_named(job):
    base = "from feed where id < {{ env_var('MOST') }}"
    job.env |= WITH_VARIABLE
    job.new_project(models(base=base, top="from " + ref("base")), TABLES).run().expect("succeeded", 0)
    job.run(MOST=2).expect("refused", 2)
    job.write(models(base=base.replace("'MOST'", "'MO' ~ 'ST'"), apart="select {{ env_var('MOST') }}"))
    run = job.run(MOST=2).expect("failed", 1)
    assert ("the variable MOST" in run.transcript, counts(job, "base")) == (True, [90])
    job.run("build", "--select", "+top", MOST=2).expect("succeeded", 0)
    assert counts(job, "base") == [2]


@pytest.mark.thorough
@pytest.mark.parametrize(("args", "env"), [(["--full-refresh"], {}), ([], {"MOST": 2})])
def test_no_parent_lags_behind_a_run_that_reloads(job, args, env):
    job.env |= WITH_VARIABLE
    bodies = models(base=LAGS + "from feed", top=f"from {ref('base')} -- {{{{ env_var('MOST') }}}}")
    job.new_project(bodies, TABLES).run().expect("succeeded", 0)
    job.rows("delete from feed where id >= 5")
    job.run("build", *args, **env).expect("succeeded", 0)
    assert counts(job, "top") == [5]


@pytest.mark.thorough
def test_a_hook_that_logs_the_triggers_and_a_column_named_like_a_macro_stop_nothing(job):
    job.rows("create table audit (files text)")
    log = json.dumps("insert into audit values ('{{ env_var('DBT_RUN_TRIGGERS', '[]') }}')")
    macro = {"macros/m.sql": "{% macro most() %}{{ var('most', 90) }}{% endmacro %}"}
    bodies = models(base="select id as most from feed", top=f"from {ref('base')} where most < {{{{ most() }}}}")
    job.new_project(macro | bodies, f"models: {{+materialized: table, +post-hook: {log}}}").drop_trigger()
    job.run().expect("succeeded", 0)
    job.run(*ONE_OFF, DBT_RUNNER_TRIGGER="").expect("succeeded", 0)
    assert counts(job, "base", "top") == [90, 2]


SET_UP = """{% macro set_up(most) %}
{% do run_query('create or replace table p as select ' ~ most ~ ' as most') %}{% endmacro %}"""
SAME_SCHEMA = "{% macro generate_schema_name(custom, node) %}{{ custom or target.schema }}{% endmacro %}"
WINDOW = ["--event-time-start", day(2), "--event-time-end", day(1)]
BY_WINDOW = "{{ 2 if invocation_args_dict.get('event_time_start') else 90 }}"


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("files", "settings", "args", "env"),
    [
        (models(base="from feed where id < (from p)"), "", ["--before", "run-operation set_up --args 'most: 2'"], {}),
        (
            models(base="{{ config(meta={'a': 1}) }} from feed limit {{ model.config.meta.most if execute }}"),
            """  +meta: {most: "{{ var('most', 90) }}"}""",
            ONE_OFF[1:],
            {},
        ),
        (
            models(base="{{ config(schema='main') }} from feed {{ 'limit 2' if target.name == 'dev' }}"),
            "",
            ["--target", "dev"],
            {},
        ),
        (models(base="{{ config(schema='main') }} from " + ref("first"), first="from feed"), "", ["-t", "dev"], {}),
        (
            models(base="from " + ref("first"), first="from feed limit " + BY_WINDOW),
            "",
            [*WINDOW, "--select", "first top"],
            {},
        ),
        (
            models(base="from feed where id < (from p)"),
            "on-run-start: " + json.dumps("update p set most = {{ 2 if env_var('DBT_EVENT_TIME_START', '') else 90 }}"),
            [],
            {"DBT_EVENT_TIME_START": day(2), "DBT_EVENT_TIME_END": day(1)},
        ),
    ],
    ids=["a step", "a folder's config", "a target", "another target's parent", "a named parent", "a window's variable"],
)
def test_no_other_route_lets_a_one_off_run_rewrite_an_ancestor(job, files, settings, args, env):
    top = models(top="from " + ref("base")) | {"macros/m.sql": SET_UP + SAME_SCHEMA}
    job.new_project(files | top, "models:\n  +materialized: table\n" + settings)
    job.write({"profiles.yml": (job.project / "profiles.yml").read_text() + DEV})
    job.env["DBT_RUNNER_BEFORE"] = "run-operation set_up --args 'most: 90'"
    job.run().expect("succeeded", 0)
    run = job.run("build", *args, **env).expect("failed", 1)
    assert ("rebuild it with one-off values" in run.transcript, counts(job, "base")) == (True, [90])


@pytest.mark.thorough
def test_build_after_keeps_nothing_that_another_jobs_start_hook_shaped(job):
    hook = json.dumps("create or replace table p as select {{ env_var('MOST') }}")
    bodies = models(base=LAGS + "from feed where id < (from p)", top="from " + ref("base"))
    job.new_project(bodies, f"{TABLES}on-run-start: {hook}").env["DBT_RUNNER_DEPLOYED"] = ""
    for most in (2, 5):
        job.run(MOST=most).expect("succeeded", 0)
        assert counts(job, "top") == [most]


@pytest.mark.thorough
def test_the_job_does_not_trust_a_stand_in_that_a_backfill_made(job):
    job.new_project(models(base=LIMITED, top="from " + ref("base")), TABLES)
    job.env |= {"DBT_RUNNER_UPSTREAM_STOP": "base", "DBT_RUNNER_DEPLOYED": ""}
    job.run(*ONE_OFF).expect("succeeded", 0)
    job.run().expect("succeeded", 0)
    assert counts(job, "top") == [90]


@pytest.mark.thorough
def test_a_jobs_variable_begins_no_incremental_model_beyond_its_boundary(job):
    history = "{{ config(materialized='incremental', unique_key='id') }} from feed where id < {{ env_var('MOST') }}"
    job.new_project(models(history=history, base="from " + ref("history"), top="from " + ref("base")), TABLES)
    record = json.dumps({"select": "top", "upstream_stop": "base", "variables": {"MOST": "2"}})
    run = job.run(MOST=2, DBT_RUNNER_UPSTREAM_STOP="base", DBT_RUNNER_DEPLOYED=record).expect("refused", 2)
    assert "history, which is another job's" in run.transcript


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("most", "top"), [("os.getenv('MOST')", "true"), ("limits.MOST", "id < {{ env_var('MOST') }}")]
)
def test_a_one_off_variable_rewrites_no_python_ancestor_that_reads_it(job, most, top):
    imported = most.partition(".")[0]
    python = f"import {imported}\ndef model(dbt, session):\n    return session.sql('from feed limit ' + {most})"
    files = {"models/base.py": python, "lib/limits.py": "import os\nMOST = os.environ['MOST']"}
    job.new_project(files | models(top=f"from {ref('base')} where {top}"), TABLES)
    profiles = (job.project / "profiles.yml").read_text()
    job.write({"profiles.yml": profiles.replace("type: duckdb", f"type: duckdb, module_paths: [{job.project}/lib]")})
    job.run(**WITH_VARIABLE).expect("succeeded", 0)
    job.run(**WITH_VARIABLE | {"MOST": 2}).expect("refused", 2)
    assert counts(job, "base") == [90]


@pytest.mark.thorough
def test_a_full_refresh_serves_a_pending_trigger_and_needs_none(job):
    job.new_project(models(top=APPEND + "from feed")).drop_trigger()
    job.env["DBT_RUNNER_DEPLOYED"] = ""
    job.run("build", "--full-refresh").expect("succeeded", 0)
    job.run().expect("idle", 0)
    assert counts(job, "top") == [90]
    job.rows("delete from feed where id >= 5")
    job.run("build", "--full-refresh").expect("succeeded", 0)
    assert counts(job, "top") == [5]


@pytest.mark.thorough
def test_a_window_leaves_alone_the_readers_of_what_hooks_write_without_it(job):
    hooks = ["{{ log(flags.FULL_REFRESH) }}", "create or replace macro most() as {{ 5 if flags.WHICH else 5 }}"]
    bodies = models(base="from feed where id < most()", top=daily_batches(3) + "from " + ref("base"))
    job.rows("create table base as from feed")
    window = "--event-time-start", day(2), "--event-time-end", day(1)
    job.new_project(bodies, f"{TABLES}on-run-start: {json.dumps(hooks)}").run("build", *window).expect("succeeded", 0)
    assert counts(job, "base") == [5]


@pytest.mark.thorough
def test_a_hook_that_only_logs_a_var_does_not_taint_the_next_one(job):
    hooks = ["{{ log(var('most', 90)) }}", "create or replace table p as select 5 as most"]
    bodies = models(base="from feed where id < (from p)", top=f"from {ref('base')} limit {{{{ var('most', 90) }}}}")
    job.rows("create table base as from feed")
    job.new_project(bodies, f"{TABLES}on-run-start: {json.dumps(hooks)}").run(*ONE_OFF).expect("succeeded", 0)
    assert counts(job, "base", "top") == [5, 2]


@pytest.mark.thorough
def test_a_new_release_is_not_blamed_on_a_backfill(job):
    base = """{{ config(post_hook="select '" ~ invocation_id ~ "'") }} select *, {{ var('vat') }} as vat from feed"""
    macro = {"macros/m.sql": "{% macro lookback() %}{{ var('most', 90) }}{% endmacro %}"}
    bodies = macro | models(base=base, top=f"from {ref('base')} where id < {{{{ lookback() }}}}")
    job.new_project(bodies, TABLES + "vars: {vat: 19}").run().expect("succeeded", 0)
    settings = (job.project / "dbt_project.yml").read_text().replace("vat: 19", "vat: 20")
    job.write({"dbt_project.yml": settings}).run(*ONE_OFF).expect("succeeded", 0)
    assert job.rows("select vat from top") == [(20,), (20,)]


@pytest.mark.thorough
@pytest.mark.parametrize("store", [{}, {"DBT_RUNNER_STORE": "none"}], ids=["on record", "older than the store"])
def test_an_edit_does_not_open_a_shared_table_to_another_target(job, store):
    base = "from feed {{ 'limit 2' if target.name == 'dev' }}"
    job.new_project(models(base=base, top="from " + ref("base")), TABLES)
    profile = (job.project / "profiles.yml").read_text()
    dev = "    dev: {type: duckdb, schema: main, path: \"{{ env_var('DBT_DUCKDB_PATH') }}\"}\n"
    job.write({"profiles.yml": profile + dev}).run(**store).expect("succeeded", 0)
    job.write(models(base=base + " -- edited")).run("build", "-t", "dev").expect("failed", 1)
    assert counts(job, "base") == [90]


@pytest.mark.thorough
@pytest.mark.parametrize(
    "undo",
    ["delete from mark", "{% for id in selected_resources %}delete from {{ graph.nodes[id].alias }};{% endfor %}"],
    ids=["its watermark", "its rows"],
)
def test_a_hook_undoes_no_ancestor_for_a_full_refresh_that_it_does_not_get(job, undo):
    job.rows("create table mark (id int)")
    config = "{{ config(materialized='incremental', post_hook='insert into mark select max(id) from {{ this }}') }}"
    bodies = models(
        base=config + "from feed where id > (select ifnull(max(id), -1) from mark)", top="from " + ref("base")
    )
    hook = json.dumps(f"{{% if flags.FULL_REFRESH %}}{undo}{{% endif %}}")
    job.new_project(bodies, f"{TABLES}on-run-start: {hook}").run().expect("succeeded", 0)
    assert "--exclude base" in job.run("build", "--full-refresh").expect("refused", 2).finished["message"]
    job.run().expect("succeeded", 0)
    assert counts(job, "base", "top") == [90, 90]


@pytest.mark.thorough
def test_an_ancestor_is_judged_as_it_is_without_the_window(job):
    base = (
        f"{{% set most = {BY_WINDOW[2:-2]} %}}{{{{ config(materialized='incremental', pre_hook='"
        "{% if is_incremental() %}delete from {{ this }} where id = ' ~ most ~ '{% endif %}') }}"
        "select {{ most }} as id, now() as ts"
    )
    job.new_project(models(base=base, top=daily_batches(3) + "from " + ref("base")), TABLES)
    job.run().expect("succeeded", 0)
    job.run("build", *WINDOW).expect("succeeded", 0)
    assert job.rows("select id from base") == [(90,)]


@pytest.mark.thorough
def test_a_value_is_followed_through_the_answer_to_a_hooks_query(job):
    staging = "create or replace table q as from feed limit {{ run_query('from p')[0][0] if execute else 0 }}"
    hooks = json.dumps(["create or replace table p as select {{ var('most', 90) }}", staging])
    job.new_project(models(base="from q", top="from " + ref("base")), f"{TABLES}on-run-start: {hooks}")
    job.run().expect("succeeded", 0)
    job.run(*ONE_OFF).expect("failed", 1)
    assert counts(job, "base") == [90]


@pytest.mark.thorough
def test_a_moved_source_an_export_and_a_key_named_like_a_macro_stop_no_backfill(job):
    export = f"{{{{ config(post_hook=\"copy feed to '{job.folder}/x.csv'\") }}}} from feed limit {{{{ id() }}}}"
    keyed = "{{ config(materialized='incremental', unique_key=['id']) }} -- depends_on: " + ref("first")
    bodies = models(first="select 1", base=f"{keyed}\nfrom {source('feed')}", top="from " + ref("base"), export=export)
    macro = {"macros/m.sql": "{% macro id() %}{{ var('most', 90) }}{% endmacro %}"}
    job.new_project(bodies | macro | sources("feed"), TABLES).run().expect("succeeded", 0)
    moved = "sources: [{name: raw, schema: main, tables: [{name: feed, identifier: feed_2}]}]"
    job.write({"models/sources.yml": moved})
    job.run(*ONE_OFF, "--select", "top export", "--threads", "1").expect("succeeded", 0)
    assert counts(job, "export", "top") == [2, 90]


@pytest.mark.thorough
def test_a_var_that_disables_a_model_rewrites_no_ancestor_that_goes_by_the_graph(job):
    nodes = "graph.get('nodes', {}).values()"
    base = f"select 0 {{% for node in {nodes} if 'feed' in node.tags %}} union all select 1 {{% endfor %}}"
    extra = "{{ config(tags='feed', enabled=var('most', 9) > 2) }} select 1"
    job.new_project(models(extra=extra, base=base, top="from " + ref("base")), TABLES).run().expect("succeeded", 0)
    assert "other SQL from `graph`" in job.run(*ONE_OFF).expect("failed", 1).transcript
    assert counts(job, "base") == [2]


@pytest.mark.thorough
def test_a_var_that_leaves_a_load_out_empties_no_ancestor(job):
    load = "{% if not var('most', 0) %} insert into main.feed_2 from feed {% endif %}"
    job.new_project(
        models(base="from feed_2", top="from " + ref("base")), TABLES + start_hooks("delete from feed_2", load)
    )
    job.run().expect("succeeded", 0)
    job.run(*ONE_OFF).expect("failed", 1)
    assert counts(job, "base") == [90]


@pytest.mark.thorough
def test_another_target_writes_no_shared_snapshot_that_has_no_record(job):
    snapshot = SNAPSHOT.replace("config(", "config(target_schema='main', ")
    job.new_project(models(top="from " + ref("base")) | {"snapshots/s.sql": snapshot}, TABLES)
    job.write({"profiles.yml": (job.project / "profiles.yml").read_text() + DEV})
    job.run(DBT_RUNNER_STORE="none").expect("succeeded", 0)
    job.rows("insert into feed values (-1, now())")
    assert "may share its table" in job.run("build", "--target", "dev").expect("failed", 1).transcript
    assert counts(job, "base") == [90]


@pytest.mark.thorough
def test_a_typed_selection_replaces_the_jobs_selector_and_loses_no_model_to_its_exclusion(job):
    selectors = {"selectors.yml": "selectors: [{name: all, definition: 'fqn:*'}]"}
    job.new_project(models(base="from feed", top="from " + ref("base")) | selectors, TABLES)
    job.env |= {"DBT_SELECT": "", "DBT_SELECTOR": "all", "DBT_EXCLUDE": "base", "DBT_RUNNER_DEPLOYED": ""}
    run = job.run("build", "--select", "base top").expect("refused", 2)
    assert "--select names base, which DBT_EXCLUDE leaves out" in run.finished["message"]
    job.run("build", "--select", "base top", "--exclude", "").expect("succeeded", 0)
    assert counts(job, "top") == [90]


@pytest.mark.thorough
def test_a_run_of_another_project_leaves_the_trigger(job, tmp_path):
    job.new_project(models(top="from feed")).drop_trigger()
    job.env["DBT_RUNNER_DEPLOYED"] = json.dumps({"select": "top", "target": "", "trigger": str(job.trigger)})
    job.run("build", "--project-dir", shutil.copytree(job.project, tmp_path / "other")).expect("succeeded", 0)
    assert job.trigger.exists()


@pytest.mark.thorough
def test_an_override_does_not_add_a_table_to_itself(job):
    base = "from feed {% if load_relation(this) %} union all from {{ this }} {% endif %}"
    job.new_project(models(base=base, top="from " + ref("base")), TABLES).run().expect("succeeded", 0)
    assert "reads its own table" in job.run(*ONE_OFF).expect("failed", 1).transcript
    assert counts(job, "base") == [90]


@pytest.mark.thorough
def test_a_var_in_an_override_of_dbts_macro_cuts_no_table_that_has_no_record(job):
    macro = """{% macro create_table_as(temporary, relation, sql, language='sql') %}
      create table {{ relation }} as from ({{ sql }}) limit {{ var('most', 90) }}; {% endmacro %}"""
    job.new_project(models(base="from feed", top="from " + ref("base")) | {"macros/m.sql": macro}, TABLES)
    job.rows("create table base as from feed")
    job.run(*ONE_OFF).expect("failed", 1)
    assert counts(job, "base") == [90]


@pytest.mark.thorough
def test_a_backfill_begins_no_custom_materialization_that_was_not_named(job):
    macro = """{% materialization adds, default %}{% call statement('main') %}
      create table if not exists {{ this }} as {{ sql }}{% endcall %}
      {{ adapter.commit() }}{{ return({'relations': []}) }}{% endmaterialization %}"""
    bodies = models(base="{{ config(materialized='adds') }} " + LIMITED, top="from " + ref("base"))
    job.new_project(bodies | {"macros/m.sql": macro}, TABLES).run(*ONE_OFF).expect("refused", 2)
    job.run().expect("succeeded", 0)
    assert counts(job, "top") == [90]


@pytest.mark.thorough
def test_one_off_vars_rewrite_no_stored_failures_of_an_ancestors_test(job):
    test = "{{ config(store_failures=true, severity='warn') }} " + LIMITED.replace("feed", ref("base"), 1)
    job.new_project(models(base="from feed", top="from " + ref("base")) | {"tests/low.sql": test}, TABLES)
    job.run(*ONE_OFF).expect("succeeded", 0)
    job.run().expect("succeeded", 0)
    assert job.run(*ONE_OFF).expect("refused", 2).finished["message"].endswith("--exclude low")
    job.run(*ONE_OFF, "--exclude", "low").expect("succeeded", 0)


@pytest.mark.thorough
def test_one_off_vars_rewrite_no_stored_failures_through_a_generic_tests_where(job):
    test = "not_null: {config: {store_failures: true, where: \"id < {{ var('most', 90) }}\"}}"
    files = {"models/s.yml": "models: [{name: base, columns: [{name: id, data_tests: [{" + test + "}]}]}]"}
    job.new_project(models(base="from feed", top="from " + ref("base")) | files, TABLES).run().expect("succeeded", 0)
    assert "--exclude not_null_base_id" in job.run(*ONE_OFF).expect("refused", 2).finished["message"]


@pytest.mark.thorough
def test_one_off_vars_reach_no_stored_failures_through_a_hooks_table(job):
    test = "{{ config(store_failures=true, severity='warn') }} from " + ref("base") + " where id < (from params)"
    hook = "on-run-start: ['create or replace table params as select {{ var(\"most\", 90) }} as n']\n"
    job.new_project(models(base="from feed", top="from " + ref("base")) | {"tests/low.sql": test}, TABLES + hook)
    job.run().expect("succeeded", 0)
    assert "one-off values" in job.run(*ONE_OFF).expect("failed", 1).transcript
    assert counts(job, "main_dbt_test__audit.low") == [90]


@pytest.mark.thorough
def test_a_backfill_reads_no_view_of_the_jobs_whose_dropped_table_it_has_rebuilt(job):
    view = "{{ config(materialized='view') }} " + LIMITED.replace("feed", ref("first"), 1)
    job.new_project(models(first="from feed", base=view, top=APPEND + "from " + ref("base")), TABLES)
    job.run().expect("succeeded", 0)
    job.rows("drop table first")
    assert "one-off values" in job.run(*ONE_OFF).expect("failed", 1).transcript
    assert counts(job, "top") == [90]


@pytest.mark.thorough
def test_one_off_vars_rewrite_no_ancestor_through_a_columns_meta(job):
    columns = "models: [{name: base, columns: [{name: id, config: {meta: {most: \"{{ var('most', 90) }}\"}}}]}]"
    base = "from feed where id < {{ model.columns.id.config.meta.most if execute else 0 }}"
    job.new_project(models(base=base, top="from " + ref("base")) | {"models/s.yml": columns}, TABLES)
    job.run().expect("succeeded", 0)
    job.run(*ONE_OFF).expect("refused", 2)


@pytest.mark.thorough
@pytest.mark.parametrize(("kind", "ending"), [("table", ("succeeded", 0)), ("view", ("refused", 2))])
def test_one_off_vars_pass_a_stop_only_if_it_is_a_view(job, kind, ending):
    stop = f"{{{{ config(materialized='{kind}') }}}} from " + ref("first")
    job.new_project(models(first=LIMITED, stop=stop, base="from " + ref("stop"), top="from " + ref("base")), TABLES)
    job.run().expect("succeeded", 0)
    job.run(*ONE_OFF, "--select", "first", "top", "--upstream-stop", "stop").expect(*ending)
    assert counts(job, "base") == [90]
