"""A job carries on from each store that a release wrote in format 1."""

import pytest

from tests.migrate.format1 import pretend_same_versions, restore
from tests.worker.tables import counts, models, values


def open_gate(job):
    job.rows("update gate set v = '1'")


def test_a_new_upload_to_a_half_done_request_is_appended_and_the_old_ones_are_not(job, gcs):
    restore("half_done_trigger", job, gcs)
    files = "{{ config(materialized='incremental') }} select 2 as id from {{ ref('first') }}, "
    job.write(models(log=files + "unnest({{ fromjson(env_var('DBT_RUN_TRIGGERS', '[]')) }}::text[])"))
    open_gate(job)
    gcs.put("in/c.done")
    job.run().expect("succeeded", 0)
    assert (job.rows("from log order by 1"), gcs.names("in/")) == ([(1,), (2,)], [])


def test_a_run_key_appends_nothing_twice_and_another_key_appends(job, gcs):
    restore("half_done_run_key", job, gcs)
    open_gate(job)
    for key, rows in (("nightly-1", 1), ("nightly-1", 1), ("nightly-2", 2)):
        job.run(DBT_RUNNER_RUN_KEY=key).expect("succeeded", 0)
        assert counts(job, "log", "gated") == [rows, rows]


def test_a_run_key_that_the_release_completed_appends_nothing(job, gcs):
    restore("complete_run_key", job, gcs)
    job.run().expect("succeeded", 0)
    assert counts(job, "log", "gated") == [1, 1]


def test_after_a_success_only_a_new_upload_appends(job, gcs):
    restore("success", job, gcs)
    job.run().expect("idle", 0)
    gcs.put("ready")
    job.run().expect("succeeded", 0)
    assert counts(job, "log", "gated") == [2, 2]


@pytest.mark.parametrize("age", [60, 3 * 86400])
def test_owed_batches_are_built(job, gcs, age):
    restore("owed_batches", job, gcs, age)
    job.rows("update events set v = '1'")
    job.run().expect("succeeded", 0)
    assert job.rows("select year(ts) from yearly order by 1") == [(2020,), (2021,), (2022,)]


def test_a_hold_lasts_until_the_code_changes(job, gcs):
    restore("held", job, gcs)
    pretend_same_versions(job)
    open_gate(job)
    assert "2 failed attempts" in job.run().expect("held", 4).finished["message"]
    job.write(models(first="select 1 as id -- mended")).run().expect("succeeded", 0)
    assert counts(job, "log", "gated") == [1, 1]


def test_modified_builds_only_what_changed_since_the_baseline(job, gcs):
    restore("baseline", job, gcs)
    assert set(job.run().expect("succeeded", 0).statuses) == {"middle", "last"}
    assert values(job, "middle", "last") == ["1", 1]
    assert set(job.write(models(apart="select 2 as id")).run().expect("succeeded", 0).statuses) == {"apart"}
    assert values(job, "apart") == [2]
