"""Real processes that overlap."""

import json
from collections import Counter

import pytest

from tests.rig.processes import wait_for

# Notes when it begins and ends, and in between waits for the file `open`.
GATED = """
import os, pathlib, time
def model(dbt, session):
    folder = pathlib.Path(os.environ["GATE_FOLDER"])
    with (folder / "diary").open("a") as diary:
        print("begin", file=diary, flush=True)
        while not (folder / "open").exists():
            time.sleep(0.05)
        print("end", file=diary)
    return session.sql("select error('told to fail')" if os.environ.get("FAIL") else "select 1 as id")
"""


@pytest.fixture
def job(job):
    children = {f"models/{name}.sql": "select * from {{ ref('gated') }}" for name in ("hourly", "daily")}
    job.new_project({"models/gated.py": GATED, **children})
    job.env |= {"GATE_FOLDER": job.folder, "DBT_RUNNER_LOCK_TTL": "18s"}
    return job


def diary(job):
    return (job.folder / "diary").read_text().split() if (job.folder / "diary").exists() else []


def open_gate(job):
    (job.folder / "open").touch()


@pytest.mark.parametrize("store", ["folder", "bucket"])
def test_sixteen_runners_make_one_build(job, gcs, store):
    job.drop_trigger()
    if store == "bucket":
        gcs.put("ready")
        job.env |= {"DBT_RUNNER_TRIGGER": "gs://landing/ready", "DBT_RUNNER_STORE": None}
    runs = [job.start() for _ in range(16)]
    wait_for(lambda: sum(run.process.poll() is None for run in runs) <= 1)
    open_gate(job)
    assert Counter((run.wait().outcome, run.code) for run in runs) == {("succeeded", 0): 1, ("busy", 0): 15}
    assert diary(job) == ["begin", "end"]
    assert gcs.get("ready") is None if store == "bucket" else not job.trigger.exists()


def test_two_jobs_with_a_shared_ancestor_take_turns(job, gcs):
    job.env["DBT_RUNNER_STORE"] = None
    for name in ("hourly", "daily"):
        gcs.put(name)
    runs = [job.start(DBT_SELECT=name, DBT_RUNNER_TRIGGER=f"gs://landing/{name}") for name in ("hourly", "daily")]
    wait_for(lambda: diary(job) and any(run.events("lock") for run in runs))
    open_gate(job)
    assert [run.expect("succeeded", 0).statuses for run in runs] == [
        {"gated": "success", "hourly": "success"},
        {"gated": "success", "daily": "success"},
    ]
    assert diary(job) == ["begin", "end", "begin", "end"]


@pytest.mark.parametrize("first_outcome", ["succeeded", "failed"])
def test_a_trigger_overwritten_mid_build_gets_its_own_build(job, gcs, first_outcome):
    job.env |= {"DBT_RUNNER_TRIGGER": "gs://landing/ready", "DBT_RUNNER_STORE": None}
    gcs.put("ready", b"first")
    first = job.start(FAIL="yes" * (first_outcome == "failed"))
    wait_for(lambda: diary(job))
    gcs.put("ready", b"second")
    second = job.start(CLOUD_RUN_EXECUTION="job-x7k2p")
    wait_for(lambda: second.events("lock"))
    shown = job.run("status").stdout
    assert f"held by run {first.events()[0]['run_id']}" in shown
    assert "1 pending" in shown

    open_gate(job)
    assert first.wait().outcome == first_outcome
    assert gcs.get("ready") == b"second"
    assert second.expect("succeeded", 0).statuses == dict.fromkeys(["gated", "hourly", "daily"], "success")
    assert gcs.get("ready") is None
    status = json.loads(gcs.get("_dbt_runner/runs/job-x7k2p/status.json"))
    assert (status["format"], status["outcome"], len(status["fingerprint"])) == (1, "succeeded", 32)
    assert {result["status"] for result in status["nodes"].values()} == {"success"}


def test_status_explains_a_hold_and_force_ends_it(job):
    job.drop_trigger()
    open_gate(job)
    job.env["DBT_RUNNER_MAX_ATTEMPTS"] = "1"
    assert "Attempts: none" in job.run("status").stdout
    job.run(FAIL="yes").expect("failed", 1)
    job.run().expect("held", 4)
    shown = job.run("status").stdout
    assert all(words in shown for words in ("Lock:     free", "1 of 1 used", "failed: gated", "build --force"))
    job.run("build", "--force").expect("succeeded", 0)
    assert "Nothing to do" in job.run("status").stdout


def test_a_full_refresh_still_builds_if_the_job_serves_their_trigger_first(job):
    job.drop_trigger()
    job.env["DBT_SELECT"] = "+hourly"
    own = job.start()
    wait_for(lambda: diary(job))
    refresh = job.start("build", "--full-refresh")
    wait_for(lambda: refresh.events("lock"))
    open_gate(job)
    own.expect("succeeded", 0), refresh.expect("succeeded", 0)
    assert "this job's lock" in refresh.transcript
    assert (diary(job), job.trigger.exists()) == (["begin", "end"] * 2, False)
