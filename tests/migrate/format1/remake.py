"""Remake the fixtures by running a checkout of a release that writes format 1. These are from commit 14152be.

    python -m tests.migrate.format1.remake CHECKOUT /srv/shop [NAME ...]

Run `make venv` in the checkout first. The folder must not exist. Its path ends up in the stores, so choose a
neutral one.
"""

from tests.migrate.fixtures import project, remake_all
from tests.migrate.format1 import FOLDER

# `log` is a blind append. `gated` fails until `update gate set v = '1'`.
CHAIN = {
    "models/first.sql": "select 1 as id",
    "models/log.sql": "{{ config(materialized='incremental') }} select id from {{ ref('first') }}",
    "models/gated.sql": "select id, v::int as v from {{ ref('log') }}, gate",
    "tests/has_ids.sql": "select * from {{ ref('first') }} where id is null",
}
YEARLY = {
    "models/stage.sql": "{{ config(event_time='ts') }} select * from events",
    "models/yearly.sql": "{{ config(materialized='incremental', incremental_strategy='microbatch', event_time='ts', "
    "batch_size='year', begin='2020-01-01') }} select ts, v::int as v from {{ ref('stage') }}",
}


def success(job, gcs):
    """The trigger was built and consumed."""
    project(job, CHAIN, gate="1", DBT_RUNNER_TRIGGER="gs://landing/ready")
    gcs.put("ready")
    yield job.run().expect("succeeded", 0)


def half_done_trigger(job, gcs):
    """Two markers are pending under a prefix. `log` has appended its row, and `gated` failed."""
    project(job, CHAIN, DBT_RUNNER_TRIGGER="gs://landing/in/")
    gcs.put("in/a.done")
    gcs.put("in/b.done")
    yield job.run().expect("failed", 1)


def half_done_run_key(job, gcs):
    """The same, for a run key and no trigger."""
    project(job, CHAIN, DBT_RUNNER_RUN_KEY="nightly-1")
    yield job.run().expect("failed", 1)


def complete_run_key(job, gcs):
    """A run key with no trigger was built to the end."""
    project(job, CHAIN, gate="1", DBT_RUNNER_RUN_KEY="nightly-1")
    yield job.run().expect("succeeded", 0)


def held(job, gcs):
    """`gated` failed in both of the attempts allowed."""
    project(job, CHAIN, DBT_RUNNER_TRIGGER="gs://landing/ready", DBT_RUNNER_MAX_ATTEMPTS="2")
    gcs.put("ready")
    yield job.run().expect("failed", 1)
    yield job.run().expect("failed", 1)
    yield job.run().expect("held", 4)


def owed_batches(job, gcs):
    """Of the events of 2020 to 2022, `yearly` lacks that of 2021, which needs `update events set v = '1'`."""
    project(job, YEARLY, DBT_RUNNER_TRIGGER="gs://landing/ready")
    job.rows(
        "create table events as select make_timestamp(y, 6, 1, 0, 0, 0) as ts, if(y = 2021, 'shut', '1') as v "
        "from range(2020, 2023) years(y)"
    )
    gcs.put("ready")
    yield job.run().expect("failed", 1)


def baseline(job, gcs):
    """A complete run, then a change to `middle` that built but broke `last`, and was reverted.

    The code equals the baseline's again, while the table `middle` still holds the change. `apart` is untouched.
    """
    files = {
        "models/apart.sql": "select 1 as id",
        "models/middle.sql": "select '1' as v",
        "models/last.sql": "select v::int as v from {{ ref('middle') }}",
    }
    project(job, files, DBT_SELECT="state:modified+")
    yield job.run().expect("succeeded", 0)
    job.write({"models/middle.sql": "select 'broken' as v"})
    yield job.run().expect("failed", 1)
    job.write(files)


if __name__ == "__main__":
    scenarios = success, half_done_trigger, half_done_run_key, complete_run_key, held, owed_batches, baseline
    remake_all(scenarios, FOLDER)
