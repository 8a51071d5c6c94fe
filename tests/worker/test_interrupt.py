"""Signals, on real dbt and DuckDB."""

import signal

import pytest

from tests.rig.processes import wait_for

pytestmark = pytest.mark.cold

# Runs for as long as the table `gate` says.
SLOW = "{{ config(materialized='table') }} select max(hash(n)) as v from range({{ rows }}) numbers(n)"
READ_GATE = "{% set rows = run_query('select n from gate')[0][0] if execute else 1 %}"


def test_sigterm_interrupts_dbt_and_the_next_run_builds_the_rest(job):
    job.new_project(
        {
            "models/first.sql": "select 1 as v",
            "models/slow.sql": READ_GATE + "-- {{ ref('first') }}\n{{ log('slow began', info=execute) }}" + SLOW,
            "models/last.sql": "select * from {{ ref('slow') }}",
        }
    ).drop_trigger()
    job.rows("create table gate as select 10000000000000 as n")
    run = job.start()
    wait_for(lambda: "slow began" in run.stdout)
    run.process.send_signal(signal.SIGTERM)
    run.expect("stopped", 143)
    assert run.finished["counts"] == {"success": 1, "cancelled": 1, "skipped": 1}
    assert job.trigger.exists()

    job.rows("update gate set n = 1")
    assert job.run().expect("succeeded", 0).statuses == {"slow": "success", "last": "success"}
