"""`doctor`, against servers that deny some things."""

import shlex

import pytest

from tests.rig.server import Reply, error
from tests.rig.storage import ROBOT

SOURCES = """
sources:
  - name: raw
    schema: "{{ env_var('DBT_BIGQUERY_DATASET') }}"
    tables:
      - {name: orders}
      - {name: unused}
      - {name: files, external: {location: "gs://lake/orders/*.csv"}}
"""


@pytest.fixture
def job(job, gcs, bigquery):
    model = "select * from {{ source('raw', 'orders') }}, {{ source('raw', 'files') }}"
    job.new_project({"models/sources.yml": SOURCES, "models/stage.sql": model})
    job.env |= {"DBT_TARGET": "cloud", "DBT_RUNNER_TRIGGER": "gs://landing/ready", "DBT_RUNNER_STORE": "gs://state"}
    gcs.buckets |= {"lake": {}, "state": {}}
    gcs.put("ready")
    bigquery.rows("create schema {dataset}")
    bigquery.rows("create table {dataset}.orders (id int64)")
    return job


def problems(run):
    return {record["check"]: record for record in run.events("check") if record["severity"] == "ERROR"}


def test_a_sound_job_has_no_problem_and_nothing_is_changed(job, gcs, bigquery):
    run = job.run("doctor", DBT_RUNNER_LOG_FORMAT="text", DBT_RUNNER_MAX_BYTES_BILLED="1TB")
    assert (run.code, run.stdout.splitlines()[-1]) == (0, "Found 0 problems."), run.stdout + run.stderr
    for words in (ROBOT, "1 pending", "orders can be read", "does not exist yet", "gs://lake", "may bill 1 TB"):
        assert words in run.stdout
    assert "unused" not in run.stdout
    assert ({request.method for request in gcs.requests}, bigquery.jobs) == ({"GET"}, {})


def test_one_run_names_every_denial_with_its_fix(job, gcs, bigquery):
    gcs.denied = {("landing", "storage.objects.delete"), ("lake", "storage.objects.get")}
    gcs.denied.add(("state", "storage.objects.create"))
    job.env["DBT_RUNNER_NEXT_TRIGGER"] = "gs://state/next.done"
    denied = (b"select 1 from", b"create table")
    bigquery.fault = lambda request, answer: error(403) if any(sql in request.body for sql in denied) else answer()
    run = job.run("doctor", DBT_RUNNER_WAIT="soon", DBT_RUNNER_STORE="gs://typo")

    found, member = problems(run), f"serviceAccount:{ROBOT}"
    assert (run.code, set(found)) == (
        1,
        {"settings", "trigger", "next trigger", "store", "dataset", "source", "files of files"},
    )
    assert "storage.objects.create on gs://state" in found["next trigger"]["message"]
    assert "storage.objects.delete" in found["trigger"]["message"]
    assert found["trigger"]["fix"].startswith("gcloud storage buckets add-iam-policy-binding gs://landing")
    assert found["store"]["fix"] == "gcloud storage buckets create gs://typo"
    viewer = f"gs://lake --member={member} --role=roles/storage.objectViewer --condition=None"
    assert found["files of files"]["fix"].endswith(viewer)
    for check, role in (("dataset", "dataOwner"), ("source", "dataViewer")):
        grant = f'GRANT `roles/bigquery.{role}` ON SCHEMA `demo-project`.`{bigquery.dataset}` TO "{member}"'
        assert shlex.split(found[check]["fix"])[-1] == grant


def test_a_bad_selection_a_wrong_location_and_no_right_to_query(job, bigquery):
    def deny(request, answer):
        if request.path.endswith(f"/datasets/{bigquery.dataset}"):
            return Reply(200, {"location": "EU"})
        return error(403) if request.path.endswith("/jobs") else answer()

    bigquery.fault = deny
    found = problems(job.run("doctor", DBT_SELECT="stgae"))
    assert set(found) == {"plan", "BigQuery jobs", "dataset"}
    assert found["BigQuery jobs"]["fix"].endswith("--role=roles/bigquery.jobUser --condition=None")
    assert "DBT_BIGQUERY_LOCATION=EU" in found["dataset"]["message"]


def test_a_dataset_that_cannot_be_seen_may_be_missing(job, bigquery):
    hidden = f"/datasets/{bigquery.dataset}"
    bigquery.fault = lambda request, answer: error(403) if request.path.endswith(hidden) else answer()
    found = problems(job.run("doctor"))["dataset"]
    assert "is missing or not granted" in found["message"] and "extra_datasets" in found["message"]
    assert "roles/bigquery.dataOwner" in found["fix"]


@pytest.mark.thorough
def test_a_state_to_defer_to_needs_its_manifest(job, tmp_path):
    run = job.run("doctor", "--defer", "--state", str(tmp_path))
    assert "manifest" in problems(run)["plan"]["message"]
