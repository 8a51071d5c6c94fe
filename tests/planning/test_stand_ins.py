"""A table that a run had to build in another job's place counts as missing until it is fit to read."""

import contextlib

import duckdb
import pytest

from tests.planning.hourly_job import DAILY, with_hourly_job
from tests.rig.processes import wait_for
from tests.worker.tables import counts, models, ref


@pytest.fixture
def job(job):
    return with_hourly_job(job)


def test_a_retry_does_not_pass_over_the_failed_test_of_a_table_that_it_had_to_build(job):
    job.rows("update feed set v = null")
    for key in ("k", "k", "another"):
        job.run(DBT_RUNNER_RUN_KEY=key).expect("failed", 1)


@pytest.mark.thorough
def test_a_stand_in_whose_test_never_ran_is_still_missing(job):
    job.rows("update feed set v = null; create table pace as select 100000000000 as n")
    slow = "{% set n = run_query('from pace')[0][0] if execute else 1 %}"
    slow += f"from {ref('mart')} where (select sum(hash(i)) from range({{{{ n }}}}) r(i)) > 0 and v is null"
    run = job.write({"models/s.yml": "", "tests/slow.sql": slow}).start(DBT_RUNNER_LOCK_TTL="5s")
    wait_for(lambda: any('"tests_due"' in path.read_text() for path in job.store.glob("ledger/*.json")))
    wait_for(lambda: "mart" in run.statuses)
    run.process.kill()
    run.process.wait()
    wait_for(lambda: _can_write(job))
    assert job.run().expect("failed", 1).statuses["hourly"] == "skipped"


def _can_write(job):
    with contextlib.suppress(duckdb.IOException):
        return job.rows("update pace set n = 2")


@pytest.mark.thorough
def test_a_table_that_a_backfill_built_unasked_is_no_stop(job):
    job.write(models(stage="from feed where id > {{ var('first', 0) }}", hourly="from " + ref("stage")))
    job.write({"models/s.yml": ""})
    job.run("build", "-s", "mart", "--vars", "first: 5", DBT_RUNNER_UPSTREAM_STOP="").expect("succeeded", 0)
    job.run(DBT_RUNNER_UPSTREAM_STOP="stage").expect("succeeded", 0)
    assert counts(job, "hourly") == [1]


@pytest.mark.thorough
def test_a_table_that_a_backfill_began_unasked_is_no_stop(job):
    hook = "{{ config(post_hook=after_commit('select * from gate')) }}"
    job.write(models(mart=DAILY + hook + "from feed where id < {{ var('most', 9) }}"))
    job.run("build", "--vars", "most: 0", "--upstream-stop", "quick").expect("failed", 1)
    job.rows("create table gate as select 1")
    job.run(DBT_EXCLUDE="test_type:generic").expect("succeeded", 0)
    assert counts(job, "hourly") == [1]


@pytest.mark.thorough
def test_a_stand_in_that_has_passed_is_not_missing_again_when_this_jobs_own_test_fails(job):
    job.rows("create table stray (v int)")
    known = f"from stray except from {ref('report')} except select v from {ref('mart')}"
    job.write(models(report="select v from " + ref("mart")) | {"tests/known.sql": known}).env["DBT_SELECT"] = "report"
    job.run().expect("succeeded", 0)
    job.rows("insert into stray values (5)")
    job.run().expect("failed", 1)
    job.rows("delete from stray; update feed set v = 11")
    assert "mart" not in job.run().expect("succeeded", 0).statuses


@pytest.mark.thorough
def test_a_stand_in_that_has_passed_is_read_as_it_is_when_a_test_fails_in_its_own_job(job):
    job.rows("create table stray (v int)")
    job.write({"tests/known.sql": f"from stray except select v from {ref('mart')}"}).run().expect("succeeded", 0)
    job.rows("insert into stray values (5)")
    job.run(DBT_SELECT="mart", DBT_RUNNER_UPSTREAM_STOP="", DBT_RUNNER_REUSE="all").expect("failed", 1)
    job.rows("update feed set v = 11")
    job.run().expect("succeeded", 0)
    assert counts(job, "nightly") == [1]


@pytest.mark.thorough
def test_a_table_that_was_built_behind_a_view_at_the_boundary_must_pass_its_tests(job):
    view = "{{ config(tags=['daily'], materialized='view') }} from " + ref("quick")
    tests = {"models/s.yml": "models: [{name: quick, columns: [{name: v, data_tests: [not_null]}]}]"}
    job.write(models(mart=view, hourly="from " + ref("mart")) | tests).run(DBT_SELECT="+mart").expect("succeeded", 0)
    job.rows("drop table quick; update feed set v = null")
    for _ in range(2):
        job.run().expect("failed", 1)
    job.run(DBT_SELECT="mart").expect("failed", 1)
    job.run().expect("failed", 1)
    job.rows("update feed set v = 11")
    job.run().expect("succeeded", 0)
    assert job.rows("select v from hourly") == [(11,)]


@pytest.mark.thorough
def test_a_backfills_stand_in_is_still_missing_after_its_own_job_has_failed_to_replace_it(job):
    mart = DAILY + "select v + (from gate) as v from feed where id <= {{ var('most', 1) }}"
    job.write(models(mart=mart, hourly="from " + ref("mart")) | {"models/s.yml": ""})
    job.rows("create table gate as select 0")
    job.run("build", "--vars", "most: 0").expect("succeeded", 0)
    job.rows("drop table gate")
    job.run(DBT_SELECT="mart").expect("failed", 1)
    job.rows("create table gate as select 0")
    job.run().expect("succeeded", 0)
    assert job.rows("from hourly") == [(10,)]


@pytest.mark.thorough
def test_a_stand_in_waits_for_no_test_of_a_table_below_it(job):
    job.run(DBT_SELECT="mart").expect("succeeded", 0)
    job.rows("drop table nightly")
    job.write(models(hourly=f"select m.v from {ref('mart')} m, {ref('nightly')}") | {"models/s.yml": ""})
    job.write({"tests/known.sql": f"from {ref('hourly')} except select v from {ref('mart')}"})
    assert ["nightly" in job.run().expect("succeeded", 0).statuses for _ in range(2)] == [True, False]


@pytest.mark.thorough
def test_a_stand_in_stays_missing_until_its_test_passes_whoever_builds_it_or_edits_the_test(job):
    job.rows("update feed set v = null")
    job.run().expect("failed", 1)
    job.run(DBT_SELECT="", DBT_RUNNER_NODES="model.tiny.mart").expect("succeeded", 0)
    job.write({"models/s.yml": "", "tests/filled.sql": f"from {ref('mart')} where v is null"})
    job.run(DBT_SELECT="mart").expect("failed", 1)
    assert job.run().expect("failed", 1).statuses["hourly"] == "skipped"


@pytest.mark.thorough
def test_a_view_that_is_reused_over_its_rebuilt_table_must_pass_its_tests(job):
    view = "{{ config(tags=['daily'], materialized='view') }} from " + ref("quick")
    tests = {"models/s.yml": "models: [{name: mart, columns: [{name: v, data_tests: [not_null]}]}]"}
    job.write(models(mart=view, hourly="from " + ref("mart")) | tests).run(DBT_SELECT="+mart").expect("succeeded", 0)
    job.rows("drop table quick; update feed set v = null")
    assert [job.run().expect("failed", 1).statuses["hourly"] for _ in range(2)] == ["skipped"] * 2


@pytest.mark.thorough
def test_a_stand_in_waits_for_no_test_that_also_reads_this_jobs_own_table(job):
    test = "{relationships: {to: ref('nightly'), field: id}}"
    tests = "models: [{name: hourly, columns: [{name: id, data_tests: [" + test + "]}]}]"
    job.write(models(hourly="select nope from " + ref("nightly"), other="from " + ref("nightly")))
    job.write({"models/s.yml": tests}).run().expect("failed", 1)
    job.rows("update feed set v = 11")
    job.run(DBT_SELECT="other").expect("succeeded", 0)
    assert job.rows("select v from nightly") == [(10,)]


@pytest.mark.thorough
def test_a_backfill_does_not_cut_a_stand_in_that_has_failed_its_test(job):
    job.write(models(mart=DAILY + "from feed where id > {{ var('first', 0) }}", hourly="from " + ref("mart")))
    job.write({"models/s.yml": "", "tests/filled.sql": f"from {ref('mart')} where v is null"})
    job.rows("update feed set v = null")
    job.run().expect("failed", 1)
    job.run("build", "--vars", "first: 5").expect("refused", 2)
    assert counts(job, "mart") == [1]
