"""A job begins another's incremental model or snapshot only with the rows that the other would have given it."""

import json

import pytest

from tests.planning.hourly_job import DAILY, SNAPSHOT, with_hourly_job
from tests.worker.tables import FILES, MERGES, counts, models, ref


@pytest.fixture
def job(job):
    return with_hourly_job(job)


def test_a_missing_incremental_model_is_not_begun_with_this_jobs_vars_and_never_replaced(job):
    kept = "{{ config(materialized='incremental', unique_key='v', tags=['daily']) }} select {{ var('v', 1) }} as v"
    job.write(models(kept=kept, hourly="from " + ref("kept"))).env["DBT_EXCLUDE"] = "resource_type:test"
    job.run(DBT_VARS="other: 2").expect("succeeded", 0)
    job.run(DBT_SELECT="kept", DBT_VARS="v: 3").expect("succeeded", 0)
    assert job.rows("from kept order by 1") == [(1,), (3,)]
    job.rows("drop table kept")
    assert "Run that job first" in job.run(DBT_VARS="v: 2").expect("refused", 2).transcript


@pytest.mark.thorough
def test_a_jobs_var_begins_no_history_beyond_its_boundary_through_a_hook(job):
    hook = json.dumps("create or replace table p as select {{ var('first', 0) }}")
    job.write({"dbt_project.yml": (job.project / "dbt_project.yml").read_text() + f"\non-run-start: {hook}"})
    assert "nightly, which is another job's" in job.run(DBT_VARS="first: 5").expect("refused", 2).transcript


@pytest.mark.thorough
@pytest.mark.parametrize("given", ["v: 2", "{}"])
def test_a_missing_incremental_model_is_not_begun_from_a_table_that_vars_have_shaped(job, given):
    base, kept = DAILY + "select {{ var('v', 1) }} as id", MERGES + DAILY + "from " + ref("base")
    job.write(models(base=base, kept=kept, one="from " + ref("base"), two="from " + ref("kept")))
    job.run(DBT_SELECT="one", DBT_VARS="v: 2").expect("succeeded", 0)
    assert "Run that job first" in job.run(DBT_SELECT="two", DBT_VARS=given).expect("refused", 2).transcript
    job.run(DBT_SELECT="base kept").expect("succeeded", 0)
    job.run(DBT_SELECT="two").expect("succeeded", 0)
    assert job.rows("from two") == [(1,)]


@pytest.mark.thorough
def test_a_missing_incremental_model_is_not_begun_from_a_table_that_a_backfill_left_unfinished(job):
    base = "{{ config(tags=['daily'], post_hook=after_commit('from gate')) }} select {{ var('v', 1) }} as id"
    job.write(models(base=base, kept=MERGES + DAILY + "from " + ref("base"), two="from " + ref("kept")))
    job.rows("create table gate as select 0")
    job.run(DBT_SELECT="base").expect("succeeded", 0)
    job.rows("drop table gate")
    job.run("build", "--select", "base", "--vars", "v: 2").expect("failed", 1)
    assert "Run that job first" in job.run(DBT_SELECT="two").expect("refused", 2).transcript


@pytest.mark.thorough
def test_a_standing_stop_hides_nothing_that_lies_beyond_a_missing_one(job):
    kept = MERGES + "select id from feed where id > {{ var('v', 0) }}"
    bodies = models(kept=kept, one=DAILY + "from " + ref("kept"), two=DAILY + "from " + ref("kept"))
    job.write(bodies | models(top=f"from {ref('one')} union all from {ref('two')}")).env["DBT_SELECT"] = "top"
    job.run(DBT_SELECT="one").expect("succeeded", 0)
    job.rows("drop table kept")
    assert "Run that job first" in job.run(DBT_VARS="v: 5").expect("refused", 2).transcript


@pytest.mark.thorough
def test_a_new_incremental_model_is_not_begun_without_a_var_that_another_job_has(job):
    job.run(DBT_SELECT="quick", DBT_VARS="v: 2").expect("succeeded", 0)
    job.write(models(kept=MERGES + DAILY + "select {{ var('v', 1) }} as id", two="from " + ref("kept")))
    assert "Run that job first" in job.run(DBT_SELECT="two").expect("refused", 2).transcript


@pytest.mark.thorough
def test_a_jobs_var_does_not_refill_an_incremental_stop_that_empty_has_cut_and_a_hook_has_written(job):
    job.write(models(kept=MERGES + DAILY + "from feed where id > {{ var('v', 0) }}", two="from " + ref("kept")))
    job.run("build", "--select", "kept", "--empty").expect("succeeded", 0)
    job.rows("insert into kept values (0, 0)")
    assert "Run that job first" in job.run(DBT_SELECT="two", DBT_VARS="v: 5").expect("refused", 2).transcript


@pytest.mark.thorough
@pytest.mark.parametrize("read", ["quick", "mart"], ids=["a table", "a view over it"])
def test_another_jobs_history_is_not_begun_from_a_table_that_may_lag(job, read):
    view = DAILY + "{{ config(materialized='view') }} from " + ref("quick")
    job.write(models(quick=DAILY + "from feed", mart=view, kept=MERGES + DAILY + "from " + ref(read)))
    job.write(models(two="from " + ref("kept"))).run(DBT_SELECT="+mart").expect("succeeded", 0)
    assert "reads quick, which this run leaves" in job.run(DBT_SELECT="two").expect("refused", 2).transcript
    job.rows("update feed set v = 11")
    job.run("build", "--select", "kept", "--upstream-stop", "").expect("succeeded", 0)
    assert job.rows("select v from kept") == [(11,)]


@pytest.mark.thorough
def test_history_that_lies_only_beyond_a_missing_stop_is_a_stop_too(job):
    job.write({"snapshots/s.sql": SNAPSHOT % "tags=[]"}).run().expect("succeeded", 0)
    job.rows("drop table mart; update feed set v = 11")
    job.run().expect("succeeded", 0)
    assert job.rows("select v from nightly") == job.rows("from hourly") == [(10,)]


@pytest.mark.thorough
def test_another_jobs_history_is_begun_from_a_view_only_if_that_has_todays_code(job):
    view = DAILY + "{{ config(materialized='view') }} from feed"
    job.write(models(mart=view, kept=MERGES + DAILY + "from " + ref("mart"), two="from " + ref("kept")))
    job.run(DBT_SELECT="mart").expect("succeeded", 0)
    job.run(DBT_SELECT="two").expect("succeeded", 0)
    job.rows("drop table kept")
    job.write(models(mart=view + " where v > 10"))
    assert "reads mart, which this run leaves" in job.run(DBT_SELECT="two").expect("refused", 2).transcript


@pytest.mark.thorough
def test_another_jobs_history_is_not_begun_from_this_jobs_list_of_triggers(job):
    job.write(models(files=DAILY + FILES, kept=MERGES + DAILY + "select file as id from " + ref("files")))
    job.write(models(two="from " + ref("kept")))
    assert "(DBT_RUN_TRIGGERS)" in job.run(DBT_SELECT="two").expect("refused", 2).transcript


@pytest.mark.thorough
def test_no_job_adds_to_a_table_that_reads_itself_beyond_a_missing_stop(job):
    log = "from feed {% if load_relation(this) %} union all from {{ this }} {% endif %}"
    job.write(models(log=log, mart=DAILY + "from " + ref("log"), two="from " + ref("mart"))).env["DBT_SELECT"] = "two"
    job.run().expect("succeeded", 0)
    job.rows("drop table mart")
    assert "add `log` to DBT_RUNNER_UPSTREAM_STOP" in job.run().expect("refused", 2).transcript
    job.run(DBT_RUNNER_UPSTREAM_STOP="tag:daily log").expect("succeeded", 0)
    assert counts(job, "two") == [1]
