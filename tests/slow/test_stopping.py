"""Stops, kills and pauses of real processes, while a BigQuery job is running."""

import json
import os
import signal
from datetime import datetime
from pathlib import Path

import pytest

from tests.rig.processes import wait_for
from tests.rig.server import Recorder, error

pytestmark = pytest.mark.cold


@pytest.fixture
def building(job, gcs, bigquery):
    """Starts a run, and returns once `first` is saved as finished and two more models are running."""
    slow = "select id as held_column from {{ ref('first') }}"
    job.new_project({"models/first.sql": "select 1 as id", "models/slow_a.sql": slow, "models/slow_b.sql": slow})
    job.env |= {"DBT_TARGET": "cloud", "DBT_RUNNER_TRIGGER": "gs://landing/ready", "DBT_RUNNER_STORE": None}
    gcs.put("ready")
    bigquery.hold = "held_column"

    def start(**env):
        run = job.start(**env)
        wait_for(lambda: len(bigquery.running) == 2 and has_saved_a_build(gcs))
        bigquery.hold = None
        return run

    return start


def lease(gcs):
    (name,) = [name for name in gcs.names() if "leases/" in name]
    return json.loads(gcs.get(name))


def stored(gcs, suffix):
    (name,) = [name for name in gcs.names() if name.endswith(suffix)]
    return json.loads(gcs.get(name))


def has_saved_a_build(gcs):
    records = [json.loads(gcs.get(name)) for name in gcs.names() if "/ledger/" in name]
    return any("built" in record["table"] for record in records) and stored(gcs, "attempts.json")["ever_built"]


def worker_of(run):
    pid = run.process.pid
    (child,) = Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
    return int(child)


def has_ended(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] == "Z"
    except OSError:
        return True


def expect_resume(job, gcs, **env):
    run = job.run(**env).expect("succeeded", 0)
    assert run.statuses == {"slow_a": "success", "slow_b": "success"}
    assert gcs.get("ready") is None
    return run


def stop_within_the_limit(run):
    """Eight seconds is the promise that Cloud Run's ten depend on, not a measure of speed."""
    signalled_at = datetime.now().timestamp()
    run.process.send_signal(signal.SIGTERM)
    run.expect("stopped", 143)
    assert datetime.fromisoformat(run.finished["time"]).timestamp() - signalled_at < 8


def test_sigterm_cancels_saves_and_releases_even_when_dbt_hangs(building, job, gcs, bigquery):
    run = building()
    assert stored(gcs, "status.json")["outcome"] == "running"
    worker = worker_of(run)
    os.kill(worker, signal.SIGSTOP)
    refusals = [error(500)]
    bigquery.fault = lambda request, answer: refusals.pop() if "/cancel" in request.path and refusals else answer()
    stop_within_the_limit(run)

    assert (len(bigquery.cancelled), has_ended(worker), gcs.throttled) == (2, True, [])
    assert (lease(gcs)["released"], lease(gcs)["jobs"]) == (True, [])
    assert stored(gcs, "status.json")["counts"] == {"success": 1, "cancelled": 2}
    expect_resume(job, gcs)


def test_sigterm_interrupts_dbt_and_ends_when_storage_and_the_webhook_hang(building, gcs, bigquery):
    with Recorder() as webhook:
        run = building(DBT_RUNNER_WEBHOOK=webhook.url)
        gcs.fault = webhook.fault = lambda *_: gcs.closed.wait() and error(503)
        # The supervisor cannot find the jobs, so only an interrupted dbt can have cancelled them.
        bigquery.fault = lambda request, answer: error(403) if "stateFilter" in request.target else answer()
        stop_within_the_limit(run)
    assert (len(bigquery.cancelled), gcs.get("ready")) == (2, b"")
    assert [request.json()["event"] for request in webhook.requests] == ["stopped"]


def test_after_sigkill_the_next_holder_cancels_the_jobs_before_it_builds(building, job, gcs, bigquery):
    run = building(CLOUD_RUN_EXECUTION="job-abc")
    worker = worker_of(run)
    run.process.kill()
    wait_for(lambda: has_ended(worker))
    queries = len(bigquery.jobs)

    bigquery.fault = lambda request, answer: error(403, "Denied") if "/cancel" in request.path else answer()
    blocked = job.run(CLOUD_RUN_EXECUTION="job-abc", CLOUD_RUN_TASK_ATTEMPT="1").expect("error", 3)
    assert "Could not cancel" in blocked.finished["message"]
    assert (len(bigquery.running), len(bigquery.jobs)) == (2, queries)

    bigquery.fault = None
    resumed = expect_resume(job, gcs)
    assert [record["message"] for record in resumed.events("cancel")] == [
        "Cancelled 2 BigQuery jobs of an earlier run."
    ]


def test_a_killed_worker_is_reported_as_out_of_memory(building, job, gcs, bigquery):
    run = building()
    os.kill(worker_of(run), signal.SIGKILL)
    assert "--memory" in run.expect("error", 3).finished["message"]
    assert len(bigquery.cancelled) == 2
    expect_resume(job, gcs, DBT_RUNNER_MAX_ATTEMPTS="1")


def test_a_short_pause_is_survived_and_a_long_one_ends_dbt_with_the_lease(building, gcs, bigquery):
    run = building(DBT_RUNNER_LOCK_TTL="10s")
    worker, writes = worker_of(run), lease(gcs)["write"]
    run.process.send_signal(signal.SIGTSTP)
    run.process.send_signal(signal.SIGCONT)
    wait_for(lambda: lease(gcs)["write"] > writes + 1)
    assert not has_ended(worker)

    run.process.send_signal(signal.SIGSTOP)
    wait_for(lambda: has_ended(worker))
    run.process.send_signal(signal.SIGCONT)
    assert run.expect("error", 3).finished["message"].startswith("Lost the lock")
    assert (len(bigquery.cancelled), gcs.get("ready")) == (2, b"")


def test_missing_bigquery_credentials_are_an_error(job):
    job.new_project({"models/one.sql": "select 1"})
    run = job.run(DBT_TARGET="cloud", DBT_BIGQUERY_PROJECT="p", DBT_BIGQUERY_DATASET="d").expect("error", 3)
    assert "no Google credentials" in run.finished["message"]


def test_a_secret_in_the_projects_name_blocks_no_run_after_a_kill(building, job, gcs, bigquery):
    job.env["DBT_ENV_SECRET_PROJECT"] = bigquery.env["DBT_BIGQUERY_PROJECT"]
    run = building(CLOUD_RUN_EXECUTION="job-abc")
    worker = worker_of(run)
    run.process.kill()
    wait_for(lambda: has_ended(worker))
    assert [each["account"] for each in lease(gcs)["jobs"]] == [None]
    bigquery.fault = lambda request, answer: error(403, "Denied") if "allUsers" in request.target else answer()
    expect_resume(job, gcs, CLOUD_RUN_EXECUTION="job-abc", CLOUD_RUN_TASK_ATTEMPT="1")
    assert len(bigquery.cancelled) == 2
