"""Which objects are triggers, and what the command does when there is none."""

import base64
import json
import signal

import pytest

from runner import settings
from runner.coordination.trigger import Triggers
from runner.execution import Execution
from runner.outcome import Refused
from runner.run.services import Services
from runner.settings.options import RawSettings
from runner.settings.triggers import TriggerSet, overlaps
from runner.store.location import Location
from tests.rig.processes import wait_for
from tests.rig.storage import ROBOT

OBJECTS = ["in/a.done", "in/a.done.bak", "in/b[1].done", "in/sub/c.done", "in/.keep", "in/state/lock.json", "top"]


@pytest.fixture(params=["folder", "bucket"])
def place(request, gcs, tmp_path, monkeypatch):
    """Puts objects in a folder or a bucket, and gives the names of those that a setting takes as triggers."""
    monkeypatch.setenv("STORAGE_EMULATOR_HOST", gcs.url)
    root = f"{tmp_path}/landing/" if request.param == "folder" else "gs://landing/"
    gcs.put("in/sub/")

    def pending(setting, objects):
        for name, data in objects.items():
            Services().store(Location.parse(root)).write(name, data, None)
        triggers = Triggers(
            TriggerSet((Location.parse(root + setting),)), Services().store, Location.parse(root + "in/state/")
        )
        return [triggers.uri(entry).removeprefix(root) for entry in triggers.pending()]

    return pending


@pytest.mark.parametrize(
    ("setting", "expected"),
    [
        ("in/a.done", ["in/a.done"]),
        ("in/a", []),
        ("in/*.done", ["in/a.done", "in/b[1].done"]),
        ("in/*/c.done", ["in/sub/c.done"]),
        ("in/**/*.done", ["in/a.done", "in/b[1].done", "in/sub/c.done"]),
        ("in/", ["in/a.done", "in/a.done.bak", "in/b[1].done", "in/sub/c.done"]),
    ],
)
def test_what_matches(place, setting, expected):
    assert place(setting, dict.fromkeys(OBJECTS, b"")) == expected


@pytest.mark.parametrize(
    ("name", "size", "under_a_prefix", "by_name"),
    [
        *[(name, 16 * 1024, True, True) for name in ("rows.csv.done", "_SUCCESS", "_READY-1", "ready", "done.txt")],
        *[(name, 0, True, True) for name in ("part-00000", "rows.json")],
        *[(name, 1, False, True) for name in ("tasks_done", "rows.bin", "execute.txt")],
        *[(name, 1, False, False) for name in ("part-00000", "rows.tab", "rows.db", "rows.csv.1")],
        *[(f"rows.{end}", 1, False, False) for end in ("CSV", "json", "tsv", "xlsx", "xml", "csv.zst", "zip")],
        ("rows.json.gz", 0, False, False),
        ("big.done", 16 * 1024 + 1, False, False),
    ],
)
def test_only_markers_are_triggers(place, name, size, under_a_prefix, by_name):
    place("elsewhere", {f"in/{name}": b"x" * size})
    for setting, is_marker in (("in/", under_a_prefix), (f"in/{name}", by_name)):
        if is_marker:
            assert place(setting, {}) == [f"in/{name}"]
        else:
            with pytest.raises(Refused, match=f"{name}, which looks like data"):
                place(setting, {})


@pytest.fixture
def job(job):
    return job.new_project(
        {"models/one.sql": "select unnest({{ env_var('DBT_RUN_TRIGGERS') | replace('\"', \"'\") }}) as uri"}
    )


def test_no_trigger_is_idle_and_imports_no_dbt(job, gcs):
    run = job.run(DBT_RUNNER_TRIGGER="gs://landing/ready", DBT_RUNNER_STORE=None, PYTHONPROFILEIMPORTTIME="1")
    run.expect("idle", 0)
    imported = {line.rpartition("|")[2].strip() for line in run.stderr.splitlines()}
    assert "google.cloud.storage" in imported
    assert not imported & {"dbt", "dbt_common", "google.cloud.logging", "google.cloud.bigquery", "jinja2"}
    assert ([request.method for request in gcs.requests], gcs.names()) == (["GET"], [])


def test_waiting_ends_with_a_build_of_all_the_triggers_and_a_copy_of_each(job, gcs):
    gcs.page_size = 2
    run = job.start(DBT_RUNNER_TRIGGER="gs://landing/días/\r", DBT_RUNNER_WAIT="5m", DBT_RUNNER_STORE=None)
    wait_for(lambda: gcs.requests)
    with gcs.mutex:
        for name in "abc":
            gcs.put(f"días/{name}.done", name.encode())
    run.expect("succeeded", 0)

    assert (gcs.names("días/"), gcs.throttled) == ([], [])
    assert len(job.rows("select * from one where uri like 'gs://landing/%'")) == 3
    (copies,) = gcs.names(f"_dbt_runner/runs/{run.finished['run_id']}/triggers/")
    kept = {copy["uri"]: base64.b64decode(copy["content"]) for copy in json.loads(gcs.get(copies))["triggers"]}
    assert kept == {f"gs://landing/días/{name}.done": name.encode() for name in "abc"}


@pytest.mark.cold
def test_waiting_ends_in_a_time_out_or_a_stop(job):
    job.run(DBT_RUNNER_TRIGGER=job.trigger, DBT_RUNNER_WAIT="0.2").expect("timed_out", 3)
    run = job.start(DBT_RUNNER_TRIGGER=job.trigger, DBT_RUNNER_WAIT="1h")
    wait_for(run.events)
    run.process.send_signal(signal.SIGINT)
    run.expect("stopped", 130)


@pytest.mark.parametrize(
    ("env", "denied", "words"),
    [
        ({}, "list", [ROBOT, "storage.objects.list", "bucket landing"]),
        ({"DBT_RUNNER_STORE": None}, "create", [ROBOT, "storage.objects.create", "bucket landing"]),
        ({"DBT_RUNNER_TRIGGER": "gs://typo/ready"}, None, ["the bucket typo does not exist"]),
        ({"DBT_RUNNER_STORE": "gs://typo"}, None, ["the bucket typo does not exist"]),
        ({"STORAGE_EMULATOR_HOST": None}, None, ["no Google credentials", "GOOGLE_APPLICATION_CREDENTIALS"]),
    ],
)
def test_trouble_with_storage_is_an_error_and_never_idle(job, gcs, env, denied, words):
    gcs.put("ready")
    gcs.denied = {("landing", f"storage.objects.{denied}")}
    run = job.run(**{"DBT_RUNNER_TRIGGER": "gs://landing/ready", **env}).expect("error", 3)
    assert all(word in run.finished["message"] for word in words), run.finished
    assert "Traceback" not in run.stdout + run.stderr
    assert gcs.names() == ["ready"]


@pytest.mark.parametrize("pattern", ["{a,b}.done", "?.done", "[ab].done", "{{ ds }}/ready"])
def test_a_wildcard_that_the_runner_lacks_is_refused(job, pattern):
    with pytest.raises(Refused, match="no wildcard here"):
        settings.load(RawSettings({}, job.environment(DBT_RUNNER_TRIGGER=f"gs://landing/{pattern}")), Execution("run"))


DEPLOYED = '{"trigger": "gs://landing/ready", "select": "a b", "exclude": null}'
IN_PROD = '{"trigger": "gs://landing/ready", "env": {"DATASET": "prod", "DBT_PROFILE": ""}}'


@pytest.mark.parametrize(
    ("flags", "env", "is_served"),
    [
        ({"select": "b  a"}, {"DBT_SELECT": "a b"}, True),
        ({"select": "a"}, {}, True),
        ({"select": "a", "trigger": "gs://landing/other"}, {"DBT_SELECT": "a b"}, True),
        ({"select": "a"}, {"DBT_SELECT": "a b"}, False),
        ({"exclude": "b"}, {"DBT_SELECT": "a b"}, False),
        ({"upstream": "False"}, {"DBT_SELECT": "a b"}, False),
        ({}, {"DBT_SELECT": "a b", "DBT_RUNNER_DEPLOYED": DEPLOYED}, True),
        ({}, {"DBT_SELECT": "a", "DBT_RUNNER_DEPLOYED": DEPLOYED}, False),
        ({}, {"DATASET": "prod", "DBT_RUNNER_DEPLOYED": IN_PROD}, True),
        ({}, {"DATASET": "scratch", "DBT_RUNNER_DEPLOYED": IN_PROD}, False),
        ({"select": "a"}, {"DBT_RUNNER_DEPLOYED": "trigger: gs://landing/ready"}, False),
        ({}, {"DBT_SELECT": "a", "DBT_RUNNER_DEPLOYED": DEPLOYED, "DBT_RUNNER_TRIGGER": "gs://landing/other"}, True),
    ],
)
def test_only_the_jobs_own_selection_serves_its_trigger(job, flags, env, is_served):
    raw = RawSettings(flags, job.environment(**{"DBT_RUNNER_TRIGGER": "gs://landing/ready", **env}))
    assert bool(settings.load(raw, Execution("run")).trigger) == is_served


@pytest.mark.parametrize(
    ("other", "is_shared"),
    [("in/a.done", True), ("in/*.done", True), ("in/more/", True), ("inbox/", False)],
)
def test_a_trigger_within_the_jobs_prefix_overlaps_it(other, is_shared):
    one, other = Location.parse("gs://bucket/in/"), Location.parse(f"gs://bucket/{other}")
    assert (overlaps(one, other), overlaps(other, one)) == (is_shared, is_shared)
