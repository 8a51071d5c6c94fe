"""The three log formats."""

import io
import json
import os
import pty
import subprocess

from runner.execution import Execution
from runner.logs import JsonLines, Log
from runner.logs.masking import Mask
from tests.rig.bigquery import write_key_file
from tests.rig.server import Recorder, Reply, error


def logged(secrets, message, **fields):
    stream, execution, mask = io.StringIO(), Execution("run-3", "nightly"), Mask()
    mask.add(secrets)
    Log(JsonLines(stream, execution), execution, mask).info("run_started", message, **fields)
    return stream.getvalue()


def test_a_record_has_what_cloud_logging_reads_and_a_short_secret_cannot_corrupt_it():
    record = json.loads(logged(["3", '"'], 'row 3 said "no"', rows=3))
    assert record.pop("time").endswith("Z")
    assert record == {
        "severity": "INFO",
        "message": "row ***** said *****no*****",
        "event": "run_started",
        "run_id": "run-3",
        "rows": 3,
        "logging.googleapis.com/labels": {"run_id": "run-3", "job": "nightly"},
        "logging.googleapis.com/operation": {"id": "run-3", "producer": "dbt-runner", "first": True},
    }


def test_one_line_of_a_secret_is_masked_too():
    assert "line two" not in logged(["line one\nline two"], "printed line two")


def test_a_huge_record_is_cut_to_one_valid_line():
    line = logged([], "é\n" * 200_000, nodes=["model.shop.orders"] * 50_000)
    record = json.loads(line)
    assert (len(line.encode()) < 100_000, line.count("\n"), record["truncated"]) == (True, 1, True)
    assert record["message"].startswith("é\n")


def test_cloud_sends_every_record_and_an_outage_changes_no_outcome(job):
    with Recorder() as api:
        api.fault = lambda request, answer: Reply(200, {"access_token": "t"}) if request.path == "/token" else answer()
        job.new_project({}).env |= {
            "DBT_RUNNER_LOG_FORMAT": "cloud",
            "DBT_RUNNER_TRIGGER": job.trigger,
            "CLOUDSDK_API_ENDPOINT_OVERRIDES_LOGGING": f"{api.url}/",
            "GOOGLE_APPLICATION_CREDENTIALS": write_key_file(job.folder / "key.json", f"{api.url}/token"),
        }
        assert job.run().code == 0
        writes = [request.json() for request in api.requests if request.path == "/v2/entries:write"]
        assert {write["logName"] for write in writes} == {"projects/demo-project/logs/dbt-runner"}
        entries = [entry for write in writes for entry in write["entries"]]
        assert [(e["severity"], e["jsonPayload"]["event"], e["operation"].get("last")) for e in entries] == [
            ("INFO", "run_started", None),
            ("INFO", "run_finished", True),
        ]

        api.fault = lambda request, answer: error(403)
        run = job.run()
        assert (run.code, "idle: No trigger" in run.stdout, "did not reach Cloud Logging" in run.stderr) == (
            0,
            True,
            True,
        )


def test_a_terminal_shows_live_progress_and_then_each_failure(job):
    job.new_project({"models/fine.sql": "select 1", "models/broken.sql": "select nope from {{ ref('fine') }}"})
    screen, terminal = pty.openpty()
    env = job.environment(DBT_RUNNER_LOG_FORMAT=None)
    with subprocess.Popen([*job.command, "build"], env=env, stdout=terminal, stderr=terminal) as process:
        os.close(terminal)
        shown = b""
        while b"failed\x1b[0m: " not in shown:
            shown += os.read(screen, 65536)
    os.close(screen)
    progress, _, summary = shown.decode().partition("broken (models/broken.sql)")
    assert process.returncode == 1
    assert all(words in progress for words in ("running fine", "1/2", "running broken", "2/2"))
    assert 'column "nope"' in summary
