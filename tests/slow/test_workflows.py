"""Both workflows, as Terraform renders them, run on workflows-emulator. It is not Google's engine."""

import base64
import json
from datetime import UTC, datetime, timedelta

import pytest
import yaml
from workflows_emulator import main as emulator
from workflows_emulator.lib import http_utils, sys_utils

from tests.slow.tofu import Tofu, copy_module

ODD_NAME = '$sys.now() "a" (b)+é.done'
RUN_URL = "https://run.googleapis.com/v2/projects/demo-project/locations/us-central1/jobs/dbt-runner-{}:run"
JOBS = {
    "hourly": {"schedule": "0 * * * *"},
    "daily": {"schedule": "0 6 * * *"},
    "orders": {"trigger": "gs://inbox/orders/", "on_upload": True},
    "odd": {"trigger": f"gs://landing/{ODD_NAME}", "on_upload": True},
    "polled": {"trigger": "gs://landing/_READY", "next": "gs://inbox/marts/polled.done"},
    "marts": {"trigger": ["gs://inbox/marts/polled.done", "gs://crm/*.ok"]},
}
# When the mocked apply says that the jobs were made.
CREATED = datetime(2026, 1, 1, tzinfo=UTC)


@pytest.fixture(scope="module")
def applied(tmp_path_factory):
    tofu = Tofu(copy_module(tmp_path_factory.mktemp("workflows") / "module")).init()
    records = tofu.apply_on_mocks({"project": "demo-project", "dataset": "analytics", "jobs": JOBS})
    (state,) = (record["test_state"] for record in records if record["type"] == "test_state")
    return {resource["address"]: resource["values"] for resource in state["values"]["root_module"]["resources"]}


def execute(applied, name, **params):
    source = applied[f"google_workflows_workflow.{name}[0]"]["source_contents"]
    return emulator.execute_workflow(yaml.safe_load(source), params)


@pytest.mark.parametrize(
    ("bucket", "name", "jobs"),
    [
        ("inbox", "orders/2026/_SUCCESS", ["orders"]),
        ("landing", ODD_NAME, ["odd"]),
        ("landing", f"{ODD_NAME}.tmp", []),
        ("landing", "orders/_SUCCESS", []),
        ("landing", "_READY", []),
        ("inbox", "marts/polled.done", ["marts"]),
        ("crm", "today.ok", ["marts"]),
    ],
)
def test_an_upload_starts_only_the_job_that_it_is_for(applied, monkeypatch, bucket, name, jobs):
    calls = []
    monkeypatch.setattr(http_utils, "request", lambda method, url, auth: calls.append((method, url, auth["type"])))

    execute(applied, "upload", event={"data": {"bucket": bucket, "name": name}})

    assert calls == [("POST", RUN_URL.format(job), "OAuth2") for job in jobs]


@pytest.mark.parametrize(
    ("hour", "successes", "overdue"),
    [
        (2, {}, []),
        (4, {}, ["hourly"]),
        (100, {"hourly": 98, "daily": 80}, []),
        (100, {"hourly": 96, "daily": 80}, ["hourly"]),
        (100, {"hourly": 98, "daily": 70}, ["daily"]),
        (100, {}, ["daily", "hourly"]),
    ],
)
def test_a_job_is_overdue_with_no_success_in_its_own_window(applied, monkeypatch, hour, successes, overdue):
    """Times are hours since the jobs were made."""

    def read_metric(method, url, auth, query):
        job = query["filter"].rpartition("dbt-runner-")[2].strip('"')
        if job not in successes:
            return {"body": {}}
        start, end = (datetime.fromisoformat(query[f"interval.{edge}Time"]) for edge in ("start", "end"))
        count = int(start <= CREATED + timedelta(hours=successes[job]) <= end)
        return {"body": {"timeSeries": [{"points": [{"value": {"int64Value": str(count)}}]}]}}

    logged = []
    monkeypatch.setattr(http_utils, "request", read_metric)
    monkeypatch.setattr(sys_utils, "now", (CREATED + timedelta(hours=hour)).timestamp)
    monkeypatch.setattr(sys_utils, "log", lambda severity, json: logged.append((json["event"], json["job"])))
    request = json.loads(base64.b64decode(applied["google_cloud_scheduler_job.overdue[0]"]["http_target"][0]["body"]))

    execute(applied, "overdue", created=json.loads(request["argument"]))

    assert logged == [("overdue", f"dbt-runner-{job}") for job in overdue]
