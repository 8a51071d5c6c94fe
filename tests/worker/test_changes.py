"""Building only what changed, by the ledger."""

import json
import shutil

import pytest

from tests.planning.top_job import start_hooks
from tests.worker.tables import APPEND, MERGES, TABLES, counts, models, ref, reused, source, sources, upload, values

pytestmark = pytest.mark.thorough


def chains(count, length):
    """Models c0_0 to cN_M: each reads the one before it in its chain."""
    files = {}
    for chain in range(count):
        for step in range(length):
            source = f"{{{{ ref('c{chain}_{step - 1}') }}}}" if step else "(select 1 as v)"
            files[f"models/c{chain}_{step}.sql"] = f"select v from {source}"
    return files


def test_one_change_in_a_hundred_models_builds_it_and_its_descendants(job):
    job.new_project(chains(10, 10)).env["DBT_SELECT"] = "state:modified+"
    assert len(job.run().expect("succeeded", 0).statuses) == 100
    assert job.run().expect("succeeded", 0).statuses == {}

    job.write({"models/c3_7.sql": "select v + 1 as v from {{ ref('c3_6') }}"})
    changed = job.run().expect("succeeded", 0)
    assert changed.statuses == dict.fromkeys(["c3_7", "c3_8", "c3_9"], "success")
    assert len(changed.events("plan")[0]["left_out"]) == 7
    assert job.rows("select v from c3_9") == [(2,)]


def test_a_change_is_followed_past_a_failure_and_built_again_when_it_is_reverted(job):
    files = chains(2, 3) | {"tests/is_small.sql": "select * from {{ ref('c0_1') }}, cap where v > most"}
    job.rows("create table cap as select 1 as most")
    job.new_project(files, TABLES).env["DBT_SELECT"] = "state:modified.body+"
    job.run().expect("succeeded", 0)
    job.write(models(c0_0="select 2 as v", c1_0="select 2 as v")).run().expect("failed", 1)
    assert values(job, "c0_1", "c0_2", "c1_2") == [2, 1, 2]

    job.rows("update cap set most = 2")
    job.write(models(c1_0=files["models/c1_0.sql"])).run().expect("succeeded", 0)
    assert values(job, "c0_2", "c1_2") == [2, 1]


def test_modified_sees_vars_new_tags_and_what_others_did_to_a_table(job):
    bodies = models(
        vat="select {{ var('vat') }} as v",
        region="select '{{ var('region') }}' as v",
        dropped="select 1 as v",
        stg="select 1 as v",
        mart=f"select v from {ref('stg')}",
        apart="select 1 as v",
    )
    files = {name: "{{ config(tags='prod') }}" + body for name, body in bodies.items()} | models(late="select 2 as v")
    job.env["DBT_SELECT"] = "state:modified+,tag:prod"
    job.new_project(files, TABLES + "vars: {vat: 20}").run(DBT_VARS="region: eu").expect("succeeded", 0)
    other = ["build", "--empty", "--select", "mart region", "--vars", "region: us"]
    job.run(*other).expect("succeeded", 0)
    assert (values(job, "region"), counts(job, "mart")) == (["us"], [0])

    job.rows("drop table dropped")
    files["models/s.yml"] = "models: [{name: late, config: {tags: [prod]}}]"
    run = job.new_project(files, TABLES + "vars: {vat: 25}").run(DBT_VARS="region: eu").expect("succeeded", 0)
    assert set(run.statuses) == {"vat", "region", "dropped", "mart", "late"}
    assert values(job, "vat", "region", "dropped", "mart", "late") == [25, "eu", 1, 1, 2]


def test_a_state_that_the_user_gives_is_used_instead(job):
    job.new_project(chains(2, 2))
    run_id = job.run().expect("succeeded", 0).finished["run_id"]
    shutil.copytree(job.store / "runs" / run_id, job.folder / "state")
    job.write({"models/c0_1.sql": "select 2 as v from {{ ref('c0_0') }}"})
    job.rows("drop view c1_1")
    run = job.run(DBT_SELECT="state:modified", DBT_STATE=job.folder / "state").expect("succeeded", 0)
    assert (run.statuses, reused(run), values(job, "c0_1")) == ({"c0_1": "success"}, {"c0_0"}, [2])


def test_fresher_sources_need_no_config_and_are_seen_through_a_view(job):
    readers = models(**{f"from_{name}": f"select v::int as v from {source(name)}" for name in "abc"})
    job.new_project(sources(*"abc") | readers, TABLES).env["DBT_SELECT"] = "source_status:fresher+"
    plan = json.loads(job.run("plan", "--json").stdout)
    assert (plan["unresolved"], len(plan["nodes"]), job.database.exists()) == (["source_status:fresher+"], 3, False)

    for name in ("a", "under_b", "c"):
        job.rows(f"create table {name} as select '1' as v")
    job.rows("create view b as from under_b")
    job.run().expect("succeeded", 0)

    job.drop_trigger()
    job.rows("update a set v = 'bad'")
    assert job.run().expect("failed", 1).statuses == {"from_a": "error"}
    job.rows("update a set v = '2'; update under_b set v = '3'")
    assert set(job.run().expect("succeeded", 0).statuses) == {"from_a", "from_b"}
    assert values(job, "from_a", "from_b", "from_c") == [2, 3, 1]


@pytest.mark.thorough
def test_a_new_upload_after_a_failure_does_not_shrink_the_plan(job):
    job.rows("create table feed as select 1 as v; create table gate as select 1")
    job.new_project(models(a="from feed", b=f"select v from {ref('a')}, gate"), TABLES).run().expect("succeeded", 0)
    job.write(models(a="select v * 10 as v from feed")).rows("drop table gate")
    upload(job, "first")
    job.run(DBT_SELECT="state:modified+").expect("failed", 1)
    job.rows("create table gate as select 1; update feed set v = 2")
    upload(job, "second")
    job.run(DBT_SELECT="state:modified+").expect("succeeded", 0)
    assert job.rows("from b") == [(20,)]
    upload(job, "third")
    assert job.run(DBT_SELECT="state:modified+").expect("succeeded", 0).statuses == {}


def test_fresher_follows_a_table_that_something_else_has_built(job):
    job.rows("create table a as select 1 as v")
    bodies = models(daily=f"from {source('a')}", hourly=f"from {ref('daily')}")
    job.new_project(sources("a") | bodies, TABLES).run().expect("succeeded", 0)
    job.rows("update daily set v = 2")
    job.run(DBT_SELECT="source_status:fresher+", DBT_EXCLUDE="daily").expect("succeeded", 0)
    assert values(job, "hourly") == [2]


def test_jobs_that_differ_only_in_their_vars_each_load_the_new_rows(job):
    job.rows("create table a as select 1 as id, 'eu' as region union all select 2, 'us' union all select 3, 'ap'")
    fact = "{{ config(materialized='incremental', unique_key='id') }} from %s where region = '{{ var('region') }}'"
    job.new_project(sources("a") | models(fact=fact % source("a"))).env["DBT_SELECT"] = "source_status:fresher+"
    for rows in (3, 6):
        for region in ("eu", "us", "ap"):
            job.run(DBT_VARS=f"region: {region}").expect("succeeded", 0)
        assert counts(job, "fact") == [rows]
        job.rows("insert into a select id + 10, region from a")


REGIONS = "create table a as select 1 as id, 'eu' as region union all select 2, 'us'"
REGION = "'{{ var('region') }}'"
PARAMS = "create or replace table {{ source('raw', 'params') }} as select " + REGION
STEP = "{% macro choose(r) %}{% do run_query('create or replace table params as select $$%s$$' % r) %}{% endmacro %}"
ROUTES = {
    "view": (REGION, ""),
    "variable": ("'{{ env_var('REGION') }}'", ""),
    "start hook": (f"(from {source('params')})", PARAMS),
    "function": ("chosen()", "create or replace macro chosen() as " + REGION),
    "step": ("(from params)", ""),
    "config": ("'{{ model.config.meta.region }}'", ""),
}


@pytest.mark.parametrize(
    "route", [pytest.param(each, marks=[] if each == "start hook" else pytest.mark.thorough) for each in ROUTES]
)
def test_each_job_appends_the_new_rows_once_by_whatever_route_its_value_comes(job, route):
    job.rows(REGIONS)
    region, hook = ROUTES[route]
    kind = "view" if route == "view" else "table"
    staged = f"{{{{ config(materialized='{kind}') }}}} from {source('a')} where region = {region}"
    bodies = models(staged=staged, fact=f"{APPEND}from {ref('staged')}")
    declared = sources("a", "params") if hook else sources("a")
    if route == "config":
        declared["models/m.yml"] = """models: [{name: staged, config: {meta: {region: "{{ var('region') }}"}}}]"""
    job.new_project(declared | bodies | {"macros/m.sql": STEP}, start_hooks(hook) if hook else "")
    job.env["DBT_SELECT"] = "source_status:fresher+"
    for rows in ([1, 2], [1, 2, 11, 12]):
        for each in ("eu", "us") * 2:
            step = {"DBT_RUNNER_BEFORE": f"run-operation choose --args '{{r: {each}}}'"}
            own = {"variable": {"REGION": each}, "step": step}.get(route, {"DBT_VARS": f"region: {each}"})
            job.run(**own).expect("succeeded", 0)
        assert job.rows("select id from fact order by 1") == [(each,) for each in rows]
        job.rows("update a set id = id + 10")


@pytest.mark.thorough
def test_a_backfill_that_puts_back_the_old_rows_does_not_hide_those_that_a_failed_job_staged(job):
    job.rows("create table a as select 1 as id; create table gate (v int)")
    staged = f"from {source('a')} where id <= {{{{ var('last', 9) }}}}"
    bodies = models(staged=staged, fact=f"{MERGES}from {ref('staged')} where not exists (from gate)")
    job.new_project(sources("a") | bodies, TABLES).env["DBT_SELECT"] = "source_status:fresher+"
    job.run().expect("succeeded", 0)
    job.rows("insert into a values (2); drop table gate")
    job.run().expect("failed", 1)
    job.rows("create table gate (v int)")
    job.run("build", "--select", "staged fact", "--vars", "last: 1").expect("succeeded", 0)
    job.run().expect("succeeded", 0)
    assert counts(job, "fact") == [2]


@pytest.mark.thorough
def test_a_job_that_failed_halfway_loads_its_rows_after_another_has_built_the_same_tables(job):
    job.rows(REGIONS)
    bodies = models(staged=f"from {source('a')} where region = {REGION}", fact=f"{MERGES}from {ref('staged')}")
    job.new_project(sources("a") | bodies | {"tests/open.sql": f"from {ref('staged')}, gate"}, TABLES)
    job.env["DBT_SELECT"] = "source_status:fresher+"
    job.run(DBT_VARS="region: eu").expect("failed", 1)
    job.rows("create table gate (v int)")
    for each in ("us", "eu"):
        job.run(DBT_VARS=f"region: {each}").expect("succeeded", 0)
    assert counts(job, "fact") == [2]


@pytest.mark.thorough
def test_each_jobs_own_append_rests_below_a_view_that_they_share(job):
    job.rows(REGIONS)
    logs = {each: f"{APPEND}from {ref('staged')}" for each in ("eu", "us")}
    job.new_project(sources("a") | models(staged=f"from {source('a')} where region = {REGION}", **logs))
    for each in ("eu", "us") * 2:
        job.run(DBT_SELECT=f"source_status:fresher+,+{each}", DBT_VARS=f"region: {each}").expect("succeeded", 0)
    assert job.rows("from eu union all from us") == [(1, "eu"), (2, "us")]


@pytest.mark.thorough
def test_a_run_without_the_jobs_step_does_not_use_up_its_new_rows(job):
    job.rows(REGIONS)
    fact = f"{MERGES}from {source('a')} where region = (from params)"
    job.new_project(sources("a") | models(fact=fact) | {"macros/m.sql": STEP})
    job.env["DBT_SELECT"] = "source_status:fresher+"
    eu, us = ({"DBT_RUNNER_BEFORE": f"run-operation choose --args '{{r: {each}}}'"} for each in ("eu", "us"))
    job.run(**us).expect("succeeded", 0)
    job.rows("update a set id = id + 10")
    for own in ({}, eu):
        job.run(**own).expect("succeeded", 0)
    assert job.rows("select id from fact order by 1") == [(2,), (11,), (12,)]


@pytest.mark.thorough
def test_each_job_loads_a_source_that_a_start_hook_rewrites_from_itself(job):
    job.rows(REGIONS)
    hooks = start_hooks(f"select {REGION}; create or replace table a as select distinct * from a")
    job.new_project(sources("a") | models(fact=f"{MERGES}from {source('a')} where region = {REGION}"), hooks)
    for rows in (2, 4):
        for each in ("eu", "us"):
            job.run(DBT_SELECT="source_status:fresher+", DBT_VARS=f"region: {each}").expect("succeeded", 0)
        assert counts(job, "fact") == [rows]
        job.rows("insert into a select id + 10, region from a")


@pytest.mark.thorough
def test_appends_rest_below_a_stop_that_has_its_own_jobs_var(job):
    job.rows(REGIONS)
    daily = f"from {source('a')} where id < {{{{ var('most', 0) }}}}"
    log = f"{APPEND}from {ref('daily')} where region = {REGION}"
    job.new_project(sources("a") | models(daily=daily, log=log), TABLES)
    job.run(DBT_SELECT="daily", DBT_VARS="{most: 9, region: any}").expect("succeeded", 0)
    job.env |= {"DBT_SELECT": "source_status:fresher+,log", "DBT_RUNNER_UPSTREAM_STOP": "daily"}
    for each in ("eu", "us") * 2:
        job.run(DBT_VARS=f"region: {each}").expect("succeeded", 0)
    assert counts(job, "log") == [2]
