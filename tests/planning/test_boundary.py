"""An hourly job leaves the tables of a daily one alone."""

import json

import pytest

from runner.outcome import Refused
from tests.planning.hourly_job import DAILY, with_hourly_job
from tests.rig.processes import short
from tests.worker.in_process import plan_of, with_parsed
from tests.worker.tables import APPEND, MERGES, counts, daily_batches, models, ref, source, sources


@pytest.fixture
def job(job):
    return with_hourly_job(job)


def tables(statuses):
    return {name for name in statuses if ":" not in name} - {"inlined"}


def test_a_node_at_the_boundary_is_built_only_if_its_table_is_missing(job):
    assert tables(job.run().expect("succeeded", 0).statuses) == {"nightly", "stage", "mart", "quick", "hourly"}
    job.rows("update feed set v = 11")
    assert tables(job.run().expect("succeeded", 0).statuses) == {"quick", "hourly"}
    job.rows("drop table mart; drop table stage")
    assert tables(job.run().expect("succeeded", 0).statuses) == {"stage", "mart", "hourly"}
    assert (counts(job, "nightly"), job.rows("from hourly")) == ([1], [(10,)])


def test_a_table_at_the_boundary_that_was_left_half_built_is_built_again(job):
    erase = "post_hook={'sql': 'delete from {{ this }} where id in (from erased)', 'transaction': false}"
    job.write(models(mart=f"{{{{ config(tags=['daily'], {erase}) }}}} from " + ref("stage")))
    job.run().expect("failed", 1)
    job.rows("create table erased as select 1")
    job.run().expect("succeeded", 0)
    assert counts(job, "hourly") == [0]


@pytest.mark.thorough
def test_a_stop_that_empty_has_left_without_rows_counts_as_missing(job):
    job.run("build", "--select", "nightly", "stage", "mart").expect("succeeded", 0)
    job.write(models(mart=DAILY + "from " + ref("quick"))).run("build", "-s", "mart", "--empty").expect("succeeded", 0)
    job.run().expect("succeeded", 0)
    assert job.rows("from hourly") == [(10,)]


@pytest.mark.thorough
def test_new_rows_beyond_the_boundary_select_nothing_until_they_have_passed_it(job):
    log = APPEND + "{{ config(tags=['hourly']) }} from " + ref("between")
    bodies = models(mart=DAILY + "from " + source("feed"), between="{{ config(tags=['hourly']) }} from " + ref("mart"))
    job.write(bodies | models(log=log) | sources("feed"))
    job.run(DBT_SELECT="mart between log").expect("succeeded", 0)
    job.rows("update feed set v = 11")
    job.env["DBT_SELECT"] = "source_status:fresher+,tag:hourly"
    assert job.run().expect("succeeded", 0).statuses == {}
    job.run(DBT_SELECT="mart").expect("succeeded", 0)
    assert [tables(job.run().expect("succeeded", 0).statuses) for _ in range(2)] == [{"between", "log"}, set()]


def test_no_test_is_added_that_compares_fresh_rows_with_those_of_a_stop(job):
    job.write(
        models(one="from " + ref("mart"), two="from " + ref("mart"), top=" ".join(map(ref, ("one", "two", "quick"))))
    )
    pairs = {"direct": ("quick", "mart"), "indirect": ("quick", "one"), "even": ("one", "two")}
    job.write({f"tests/{name}.sql": f"from {ref(a)} except from {ref(b)}" for name, (a, b) in pairs.items()})
    plan = json.loads(job.run("plan", "--json", DBT_SELECT="top").stdout)
    assert [short(node["unique_id"]) for node in plan["nodes"] if node["reason"] == "test"] == ["t:even"]
    assert "may lag" in {short(each["unique_id"]): each["reason"] for each in plan["left_out"]}["t:indirect"]


def test_the_plan_shows_where_it_stops(job):
    plan = json.loads(job.run("plan", "--json").stdout)
    assert list(map(short, plan["stops"])) == ["mart", "stage"]
    assert tables(short(node["unique_id"]) for node in plan["nodes"]) == {"quick", "hourly"}


def test_what_is_named_is_no_stop_and_a_term_that_matches_nothing_is_refused(job):
    def use(build):
        named = plan_of(job, build.project, DBT_SELECT="mart hourly", DBT_RUNNER_UPSTREAM_STOP="tag:daily")
        assert list(map(short, named.stops)) == ["nightly"]
        for stop, words in (("tag:dialy", "Did you mean daily"), ("state:modified", "an earlier run")):
            with pytest.raises(Refused, match=words):
                plan_of(job, build.project, DBT_SELECT="hourly", DBT_RUNNER_UPSTREAM_STOP=stop)

    with_parsed(job, use)


@pytest.mark.thorough
def test_a_view_at_the_boundary_needs_the_table_behind_it(job):
    job.write(models(mart="{{ config(tags=['daily'], materialized='view') }} from " + ref("stage")))
    job.run().expect("succeeded", 0)
    job.rows("drop table stage")
    job.run().expect("succeeded", 0)
    assert job.rows("from hourly") == [(10,)]


@pytest.mark.thorough
@pytest.mark.parametrize("store", [{}, {"DBT_RUNNER_STORE": "none"}], ids=["on record", "older than the store"])
@pytest.mark.parametrize("kind", [MERGES, ""], ids=["incremental", "a table"])
def test_a_stop_that_its_job_left_emptied_by_a_pre_hook_counts_as_missing(job, store, kind):
    hook = """pre_hook=before_begin("{{ 'truncate ' ~ this if load_relation(this) }}")"""
    job.write(models(mart=f"{DAILY}{kind}{{{{ config({hook}) }}}} select id, v from feed, gate"))
    job.rows("create table gate as select 1")
    job.run(DBT_SELECT="mart", **store).expect("succeeded", 0)
    job.rows("drop table gate")
    job.run(DBT_SELECT="mart").expect("failed", 1)
    job.rows("create table gate as select 1")
    assert counts(job, "mart") == [0]
    job.run(DBT_EXCLUDE="test_type:generic").expect("succeeded", 0)
    assert counts(job, "hourly") == [1]


@pytest.mark.thorough
def test_a_retry_does_not_walk_through_a_view_over_a_table_of_its_own(job):
    mart = f"{DAILY}{{{{ config(materialized='view') }}}} select n.v from {ref('nightly')} n, {ref('quick')}"
    job.write(models(mart=mart, hourly=f"select m.v from {ref('mart')} m, {ref('quick')}, gate"))
    job.run(DBT_SELECT="mart", DBT_RUNNER_UPSTREAM_STOP="").expect("succeeded", 0)
    job.rows("update feed set v = 11")
    job.run(DBT_RUNNER_RUN_KEY="k").expect("failed", 1)
    job.rows("create table gate as select 1")
    job.run(DBT_RUNNER_RUN_KEY="k").expect("succeeded", 0)
    assert counts(job, "nightly") == [1]


@pytest.mark.thorough
def test_a_stop_whose_own_job_failed_with_no_pre_hook_is_read_as_it_is(job):
    job.write(models(mart=f"{DAILY}{MERGES} select id, v::tinyint as v from feed"))
    job.run(DBT_SELECT="mart nightly stage").expect("succeeded", 0)
    job.rows("update mart set v = 12; update feed set v = 1000")
    job.run(DBT_SELECT="mart").expect("failed", 1)
    job.run().expect("succeeded", 0)
    assert job.rows("from hourly") == [(12,)]


FUNCTION = """{% materialization function_of_rows, default %}
{% call statement('main') %} {{ config.get('verb') }} mart {{ config.get('then') }} {{ sql }} {% endcall %}
{{ adapter.commit() }} {{ return({'relations': []}) }} {% endmaterialization %}"""


@pytest.mark.thorough
@pytest.mark.parametrize("making", ["verb='create or replace macro', then='() as table'", "verb='--', then='\\n'"])
def test_a_stop_that_makes_no_table_is_not_missing(job, making):
    mart = f"{{{{ config(materialized='function_of_rows', {making}) }}}}{DAILY} from {ref('stage')}"
    job.write(models(mart=mart, hourly=f"-- {ref('mart')}\nselect 10 as v") | {"macros/m.sql": FUNCTION})
    job.write({"models/s.yml": ""}).run(DBT_SELECT="+mart").expect("succeeded", 0)
    assert tables(job.run().expect("succeeded", 0).statuses) == {"hourly"}


@pytest.mark.thorough
def test_a_view_at_the_boundary_stands_until_its_own_job_points_it_at_a_renamed_table(job):
    view = "{{ config(tags=['daily'], materialized='view') }} from "
    job.write(models(mart=view + ref("stage")) | {"models/s.yml": ""}).run().expect("succeeded", 0)
    (job.project / "models/stage.sql").rename(job.project / "models/renamed.sql")
    job.write(models(mart=view + ref("renamed")))
    assert tables(job.run().expect("succeeded", 0).statuses) == {"hourly"}
    job.rows("drop table stage")
    assert tables(job.run().expect("succeeded", 0).statuses) == {"renamed", "mart", "hourly"}


@pytest.mark.thorough
def test_a_broken_view_at_the_boundary_is_missing_though_its_new_code_is_a_table(job):
    job.write(models(mart=DAILY + "{{ config(materialized='view') }} from " + ref("stage")) | {"models/s.yml": ""})
    job.run().expect("succeeded", 0)
    job.rows("drop table stage")
    job.write(models(mart=DAILY + "from " + ref("stage"))).run().expect("succeeded", 0)
    assert job.rows("from hourly") == [(10,)]


@pytest.mark.thorough
def test_a_view_at_the_boundary_is_not_missing_for_a_name_that_was_never_a_nodes(job):
    job.rows("create table trained as select 1 as weight")
    view = "{{ config(tags=['daily'], materialized='view') }} select v from " + ref("stage") + ", trained"
    hourly = f"-- depends_on: {ref('mart')}\nselect 1 as v"
    job.write(models(mart=view, hourly=hourly) | {"models/s.yml": ""}).run(DBT_SELECT="+mart").expect("succeeded", 0)
    job.rows("drop table trained")
    assert tables(job.run().expect("succeeded", 0).statuses) == {"hourly"}


@pytest.mark.thorough
def test_a_function_at_the_boundary_needs_a_real_table_behind_it(job):
    mart = "{{ config(tags=['daily'], materialized='table_function') }} from " + ref("stage")
    job.write(models(mart=mart, hourly=f"select v from {ref('mart')}()") | {"models/s.yml": ""})
    job.run(DBT_SELECT="+mart").expect("succeeded", 0)
    job.run("build", "--select", "stage", "--empty").expect("succeeded", 0)
    job.run().expect("succeeded", 0)
    assert job.rows("from hourly") == [(10,)]


@pytest.mark.thorough
def test_a_table_that_an_unfinished_run_with_empty_has_replaced_counts_as_missing(job):
    mart = "{{ config(tags=['daily'], post_hook=after_commit('from gate')) }} from " + ref("quick")
    job.write(models(mart=mart, hourly="select v from " + ref("mart")) | {"models/s.yml": ""})
    job.rows("create table gate as select 0")
    job.run(DBT_SELECT="mart").expect("succeeded", 0)
    job.rows("drop table gate")
    job.run("build", "--select", "mart", "--empty").expect("failed", 1)
    job.rows("create table gate as select 0")
    job.run().expect("succeeded", 0)
    assert job.rows("from hourly") == [(10,)]


@pytest.mark.thorough
def test_an_incremental_stop_that_empty_has_cut_counts_as_missing_though_a_hook_has_written_it_since(job):
    hook = "pre_hook='{% if is_incremental() %}delete from {{ this }}{% endif %}'"
    mart = f"{{{{ config(tags=['daily'], {hook}) }}}}{MERGES}from " + ref("quick")
    job.write(models(mart=mart, hourly="select max(v) from " + ref("mart")) | {"models/s.yml": ""})
    job.run(DBT_SELECT="mart").expect("succeeded", 0)
    job.run("build", "--select", "mart", "--empty").expect("succeeded", 0)
    job.rows("insert into mart values (0, 0)")
    job.run().expect("succeeded", 0)
    assert job.rows("from hourly") == [(10,)]


@pytest.mark.thorough
@pytest.mark.parametrize("stop", ["tag:daily", ""])
def test_a_job_that_selects_by_state_does_not_pass_over_an_ancestors_failed_test(job, stop):
    job.rows("update feed set v = null")
    job.write(models(mart=DAILY + "from feed", hourly="from " + ref("mart")))
    job.write({"models/s.yml": "models: [{name: mart, columns: [{name: v, data_tests: [not_null]}]}]"})
    job.env |= {"DBT_SELECT": "state:modified+,hourly", "DBT_RUNNER_UPSTREAM_STOP": stop}
    assert [job.run().expect("failed", 1).statuses["hourly"] for _ in range(2)] == ["skipped"] * 2
    job.rows("update feed set v = 11")
    job.run().expect("succeeded", 0)
    assert job.rows("select v from hourly") == [(11,)]


@pytest.mark.thorough
@pytest.mark.parametrize("query", ["", "{% if execute %}{% do run_query('from gate') %}{% endif %}"])
def test_a_stop_that_its_jinja_emptied_before_it_failed_counts_as_missing(job, query):
    clear = "{% if execute and is_incremental() %}{% do run_query('delete from ' ~ this) %}{% endif %}"
    mart = MERGES + DAILY + clear + query + "select id, v from feed, gate"
    job.write(models(mart=mart, hourly="select v from " + ref("mart")) | {"models/s.yml": ""})
    job.rows("create table gate as select 0")
    job.run(DBT_SELECT="mart").expect("succeeded", 0)
    job.rows("drop table gate")
    job.run(DBT_SELECT="mart").expect("failed", 1)
    assert counts(job, "mart") == [0]
    job.rows("create table gate as select 0")
    job.run().expect("succeeded", 0)
    assert job.rows("from hourly") == [(10,)]


@pytest.mark.thorough
def test_the_sources_behind_an_excluded_stop_are_not_checked(job):
    stale = "{loaded_at_field: t, freshness: {error_after: {count: 1, period: day}}}"
    job.write({"models/s.yml": f"sources: [{{name: s, schema: main, config: {stale}, tables: [{{name: old}}]}}]"})
    job.write(models(mart=DAILY + "from {{ source('s', 'old') }}", hourly="from " + ref("mart")))
    job.rows("create table old as select timestamp '2020-01-01' as t; create table mart as from old")
    job.run(DBT_EXCLUDE="mart", DBT_RUNNER_BEFORE="source freshness").expect("succeeded", 0)


@pytest.mark.thorough
def test_an_append_to_which_empty_has_added_nothing_is_still_a_stop(job):
    job.write(models(mart=APPEND + DAILY + "from " + ref("quick"), hourly="from " + ref("mart")) | {"models/s.yml": ""})
    job.run(DBT_SELECT="mart").expect("succeeded", 0)
    job.run("build", "--select", "mart", "--empty").expect("succeeded", 0)
    job.run().expect("succeeded", 0)
    assert counts(job, "hourly") == [1]


@pytest.mark.thorough
def test_a_view_at_the_boundary_is_not_missing_for_a_table_that_this_job_builds_anyway(job):
    mart = f"{DAILY}{{{{ config(materialized='view') }}}} select n.v from {ref('stage')} n, {ref('quick')}"
    job.write(models(mart=mart, stage="from feed") | {"models/s.yml": ""}).run().expect("succeeded", 0)
    job.rows("drop table quick; update feed set v = 11")
    assert tables(job.run().expect("succeeded", 0).statuses) == {"quick", "hourly"}
    assert job.rows("from hourly") == [(10,)]


@pytest.mark.thorough
def test_a_microbatch_stop_that_its_job_left_emptied_by_a_pre_hook_counts_as_missing(job):
    hook = """pre_hook=before_begin("{{ 'truncate ' ~ this if load_relation(this) }}")"""
    mart = f"{daily_batches(0)}{DAILY}{{{{ config({hook}) }}}} select v, now()::timestamp as ts from feed, gate"
    job.write(models(mart=mart, hourly="select v from " + ref("mart")) | {"models/s.yml": ""})
    job.rows("create table gate as select 1")
    job.run(DBT_SELECT="mart").expect("succeeded", 0)
    job.rows("drop table gate")
    job.run(DBT_SELECT="mart").expect("failed", 1)
    job.rows("create table gate as select 1")
    assert counts(job, "mart") == [0]
    job.run().expect("succeeded", 0)
    assert job.rows("from hourly") == [(10,)]


@pytest.mark.thorough
def test_a_microbatch_stop_counts_as_missing_until_its_full_load_has_every_batch(job):
    day = "timestamp '{{ model.batch.event_time_start.date() if model.batch else \"2020-01-01\" }}'"
    mart = (
        f"{daily_batches(2)}{DAILY} select if(ts < closed, ts, error('closed')) as ts from (select {day} as ts), gate"
    )
    job.write(models(mart=mart, hourly="from " + ref("mart")) | {"models/s.yml": ""})
    job.rows("create table gate as select current_date - 1 as closed")
    job.run(DBT_SELECT="mart").expect("failed", 1)
    assert counts(job, "mart") == [1]
    job.rows("update gate set closed = closed + 9")
    job.run().expect("succeeded", 0)
    assert counts(job, "hourly") == [3]
