"""Settings as people type them, and the refusals that need no dbt."""

import json
import os
import runpy
import subprocess

import pytest
import yaml

from runner import settings
from runner.cli.arguments import normalise
from runner.execution import Execution
from runner.outcome import Refused
from runner.settings.options import RawSettings
from runner.settings.triggers import TriggerSet, overlaps
from runner.store.location import Location
from tests.rig.processes import ROOT


@pytest.fixture
def load(job):
    job.new_project({})

    def load(flags=None, args=(), **env):
        env = {"DBT_PROJECT_DIR": str(job.project), **env}
        return settings.load(RawSettings(flags or {}, env, args), Execution.from_environment(env))

    return load


@pytest.mark.parametrize(
    ("variable", "field", "spellings", "expected"),
    [
        ("DBT_FULL_REFRESH", "full_refresh", ["True", "yes", "1", " ON ", "true\r", '"true"'], True),
        ("DBT_FULL_REFRESH", "full_refresh", ["False", "no", "0", "", " "], False),
        ("DBT_ENGINE_TARGET", "target", ["prod", " prod\r\n", "'prod'"], "prod"),
        ("DBT_RUNNER_WAIT", "wait", ["90", "90s", "1.5m", "1m30s", "90 seconds", "1 min 30 s", "90S"], 90),
        ("DBT_VARS", "vars", ["a: é", '{"a":"é"}', "{a: é}\r", '\'{"a": "\\u00e9"}\'', '{\n\t"a": "é"\n}'], {"a": "é"}),
        (
            "DBT_RUNNER_TRIGGER",
            "trigger",
            ["gs://bucket/é ü", " GS://bucket/é ü\r"],
            TriggerSet((Location("bucket", "é ü"),)),
        ),
        ("DBT_RUNNER_STORE", "store", ["gs://bucket/s", "gs://bucket/s/"], Location("bucket", "s/")),
        ("DBT_RUNNER_STORE", "store", ["none", "None"], None),
    ],
)
def test_spellings_of_one_value(load, variable, field, spellings, expected):
    assert [getattr(load(**{variable: text}), field) for text in spellings] == [expected] * len(spellings)


@pytest.mark.parametrize(
    ("variable", "text", "fix"),
    [
        ("DBT_FULL_REFRESH", "maybe", "true or false"),
        ("DBT_VARS", "{a: [1}", "not valid YAML"),
        ("DBT_VARS", "a=1", "not a mapping"),
        ("DBT_VARS", "{a:1}", "a colon and a space"),
        ("DBT_PROJECT_DIR", "/no/such/folder", "not a folder"),
        ("DBT_PROFILES_DIR", "/", "no profiles.yml"),
        *(("DBT_RUNNER_WAIT", text, "not a duration") for text in ("soon", "-5", "1h30", "500ms", "5 months")),
        ("DBT_RUNNER_LOCK_TTL", "1s", "5s or more"),
        ("DBT_RUNNER_MAX_ATTEMPTS", "0", "from 1 up"),
        *(("DBT_RUNNER_TRIGGER", text, "gs://BUCKET/NAME") for text in ("gs:/b/x", "gs://", "s3://b/x", "gs://bucket")),
        ("DBT_RUNNER_TRIGGER", "https://storage.googleapis.com/b/x", "gs://BUCKET/NAME"),
        ("DBT_RUNNER_TRIGGER", "gs://bucket//x", "doubled slash"),
        ("DBT_RUNNER_TRIGGER", "gs://bucket/_dbt_runner/lock.json", "inside the store"),
        ("DBT_RUNNER_TRIGGER", "/", "holds the dbt project"),
    ],
)
def test_a_refusal_names_the_setting_its_value_and_the_fix(load, variable, text, fix):
    with pytest.raises(Refused) as refusal:
        load(**{variable: text})
    assert f"{variable}={text!r}" in str(refusal.value)
    assert fix in str(refusal.value)


@pytest.mark.parametrize(
    ("env", "args", "words"),
    [
        ({"DBT_RUNNER_TRIGER": "x"}, (), "Did you mean DBT_RUNNER_TRIGGER?"),
        ({"DBT_RUNNER_SELECT": "x"}, (), "Did you mean DBT_SELECT?"),
        ({"DBT_SELECT": "", "DBT_EXCLUDE": "x"}, (), "DBT_SELECT is blank"),
        ({"CLOUD_RUN_JOB": "job"}, (), "DBT_RUNNER_STORE is not set"),
        ({"DBT_RUNNER_TRIGGER": "ready", "DBT_RUNNER_STORE": "none"}, (), "no lock"),
        ({"DBT_RUNNER_TRIGGER": "ready", "DBT_EMPTY": "true"}, (), "DBT_EMPTY builds no real data"),
        ({"DBT_RUNNER_TRIGGER": "ready", "DBT_ENGINE_SAMPLE": "3 days"}, (), "builds no real data"),
        ({"DBT_RUNNER_TRIGGER": "ready"}, ("--sample=3 days",), "--sample builds no real data"),
    ],
)
def test_combinations_that_are_refused(load, env, args, words):
    with pytest.raises(Refused) as refusal:
        load(args=args, **env)
    assert words in str(refusal.value)


@pytest.mark.parametrize(
    ("args", "env", "own", "serves"),
    [
        (("--threads", "4"), {}, {}, True),
        (("--resource-type", "seed"), {}, {}, False),
        (("--resource-types=seed",), {}, {}, False),
        (("--exclude-resource-type", "model"), {}, {}, False),
        (("--event-time-start", "2026-01-01", "--event-time-end", "2026-01-02"), {}, {}, False),
        ((), {"DBT_RESOURCE_TYPES": "seed"}, {}, False),
        ((), {"DBT_ENGINE_EXCLUDE_RESOURCE_TYPES": "model"}, {}, False),
        ((), {"DBT_EVENT_TIME_START": "2026-01-01"}, {}, False),
        ((), {"DBT_RESOURCE_TYPES": "seed model"}, {"resource_types": "model seed"}, True),
        ((), {}, {"resource_types": "seed"}, False),
    ],
)
def test_a_run_with_other_filters_than_the_job_leaves_its_trigger(load, args, env, own, serves):
    trigger = "gs://bucket/ready"
    deployed = json.dumps({"trigger": trigger, "select": "a", **own})
    loaded = load(args=args, DBT_RUNNER_TRIGGER=trigger, DBT_SELECT="a", DBT_RUNNER_DEPLOYED=deployed, **env)
    assert (bool(loaded.trigger), bool(loaded.trigger_left_alone)) == (serves, not serves)


LOAD = "run-operation load"
RECORDED = {"target": "prod", "vars": {"day": "2026-01-31", "n": 1}}
OWN = {"DBT_TARGET": "prod", "DBT_VARS": "{n: 1, day: 2026-01-31}"}


@pytest.mark.parametrize(
    ("record", "flags", "args", "env", "differs", "changed"),
    [
        (RECORDED, {}, (), OWN, (), ()),
        (RECORDED, {"target": "prod", "vars": OWN["DBT_VARS"]}, (), {}, (), ()),
        (RECORDED, {"vars": "{n: 1, day: 2025-03-01}"}, (), OWN, ("vars",), ("day",)),
        ({"vars": {"dry": 0}}, {}, (), {"DBT_VARS": "dry: '0'"}, ("vars",), ("dry",)),
        ({"vars": {"dry": 1}}, {}, (), {"DBT_VARS": "dry: true"}, ("vars",), ("dry",)),
        ({"vars": {"dry": 1}}, {}, (), {"DBT_VARS": '{"dry": true}'}, ("vars",), ("dry",)),
        ({"vars": {"dry": False}}, {}, (), {"DBT_VARS": "dry: 'False'"}, ("vars",), ("dry",)),
        (RECORDED, {}, (), OWN | {"DBT_VARS": "{n: 1, more: 2}"}, ("vars",), ("day", "more")),
        (RECORDED, {}, (), OWN | {"DBT_TARGET": "dev"}, ("target",), ()),
        (RECORDED, {}, ("--profile", "other"), OWN, ("target",), ()),
        (RECORDED, {}, ("--defer",), OWN, ("deferral",), ()),
        (RECORDED, {}, (), OWN | {"DBT_DEFER": "true"}, ("deferral",), ()),
        (RECORDED | {"defer": True}, {}, (), OWN | {"DBT_DEFER": "true"}, (), ()),
        (RECORDED, {"upstream_stop": "tag:daily"}, (), OWN, ("selection",), ()),
        ({"target": "", "vars": {}}, {}, (), OWN, ("target", "vars"), ("day", "n")),
        (RECORDED, {"full_refresh": "true"}, (), OWN, ("full refresh",), ()),
        (RECORDED, {}, (), OWN | {"DBT_FULL_REFRESH": "true"}, (), ()),
        (RECORDED | {"full_refresh": False}, {}, (), OWN | {"DBT_FULL_REFRESH": "true"}, ("full refresh",), ()),
        (RECORDED | {"full_refresh": True}, {}, (), OWN | {"DBT_FULL_REFRESH": "yes"}, (), ()),
        (RECORDED | {"before": [LOAD]}, {}, (), OWN | {"DBT_RUNNER_BEFORE": ""}, ("steps",), ()),
        (RECORDED | {"before": [LOAD]}, {"before": f"dbt {LOAD}", "after": "docs generate"}, (), OWN, (), ()),
        (RECORDED, {"after": LOAD}, (), OWN | {"DBT_RUNNER_AFTER": "docs generate"}, ("steps",), ()),
        (None, {"full_refresh": "true"}, (), OWN, ("full refresh",), ()),
        # Where nothing is recorded, the variables are the job's own.
        *(
            row
            for record in ({}, None)
            for row in [
                (record, {}, (), OWN | {"DBT_DEFER": "true"}, (), ()),
                (record, {"target": "prod"}, (), OWN, (), ()),
                (
                    record,
                    {"target": "dev", "vars": "n: 1"},
                    ("--defer",),
                    OWN,
                    ("target", "vars", "deferral"),
                    ("day",),
                ),
            ]
        ),
    ],
)
def test_a_run_with_other_values_than_the_job_is_an_override(load, record, flags, args, env, differs, changed):
    trigger = "gs://bucket/ready"
    deployed = "" if record is None else json.dumps({"trigger": trigger, "select": "a", **record})
    job = {"DBT_RUNNER_TRIGGER": trigger, "DBT_RUNNER_NEXT_TRIGGER": "gs://bucket/next", "DBT_SELECT": "a"}
    loaded = load(flags, args, DBT_RUNNER_DEPLOYED=deployed, **job, **env)
    assert (loaded.override.settings, loaded.override.vars) == (differs, changed)
    assert (bool(loaded.trigger), bool(loaded.next_triggers)) == (not differs, not differs)


@pytest.mark.parametrize(
    ("trigger", "is_override"),
    [
        ("gs://landing/orders/", True),
        ("gs://landing/orders/1.done", True),
        ("gs://landing/other", False),
        (None, False),
    ],
)
def test_a_run_with_a_part_of_the_jobs_trigger_is_an_override(load, trigger, is_override):
    own = ["gs://landing/orders/", "gs://landing/stock"]
    job = {"DBT_RUNNER_TRIGGER": json.dumps(own), "DBT_RUNNER_NEXT_TRIGGER": "gs://landing/next", "DBT_SELECT": "a"}
    deployed = json.dumps({"trigger": own, "select": "a"})
    loaded = load({"trigger": trigger} if trigger else {}, (), DBT_RUNNER_DEPLOYED=deployed, **job)
    assert (not loaded.trigger, not loaded.next_triggers) == (is_override, is_override)


def finish_image(project, env):
    """The Dockerfile's last line, after ENV lines that set `env`."""
    (project / ".dbt-runner-prepared").mkdir()
    command = (ROOT / "Dockerfile").read_text().splitlines()[-1].removeprefix("RUN ")
    subprocess.run(
        ["sh", "-c", command], cwd=project, env={"PATH": os.defpath, "DBT_PROJECT_DIR": project, **env}, check=True
    )


@pytest.mark.parametrize(
    ("of_image", "of_run", "serves"),
    [
        ({}, {}, True),
        ({}, {"DBT_BIGQUERY_THREADS": "2"}, True),
        ({}, {"DBT_BIGQUERY_DATASET": "scratch"}, False),
        ({}, {"DBT_BIGQUERY_PROJECT": "scratch"}, False),
        ({}, {"DBT_PROFILE": "scratch"}, False),
        ({}, {"DBT_ENGINE_PROFILE": "scratch"}, False),
        ({"DBT_PROFILE": "prod"}, {}, True),
        ({"DBT_TARGET": "prod", "DBT_VARS": "region: eu"}, {}, True),
        ({"DBT_EXCLUDE_RESOURCE_TYPES": "unit_test", "DBT_EXCLUDE": "slow", "DBT_DEFER": "true"}, {}, True),
        ({"DBT_TARGET": "prod"}, {"DBT_TARGET": "dev"}, False),
        ({"DBT_PROFILE": "prod"}, {"DBT_PROFILE": "scratch"}, False),
        # An image that keeps no record of its variables may have set it.
        (None, {"DBT_PROFILE": "prod"}, True),
    ],
)
def test_job_yaml_as_it_comes_tells_a_run_with_other_tables(load, job, of_image, of_run, serves):
    spec = yaml.safe_load((ROOT / "cloudrun/job.yaml").read_text().replace("PROJECT_ID", "my-project"))
    (container,) = spec["spec"]["template"]["spec"]["template"]["spec"]["containers"]
    if of_image is not None:
        finish_image(job.project, of_image)
    env = (of_image or {}) | {entry["name"]: entry["value"] for entry in container["env"]} | of_run
    assert bool(load(DBT_RUNNER_TRIGGER="gs://bucket/ready", **env).trigger) == serves


@pytest.mark.parametrize(
    ("env", "serves"),
    [({}, True), ({"THREADS": "2"}, True), *(({name: "b"}, False) for name in ("SCHEMA", "FILE", "ATTACHED"))],
)
def test_a_run_whose_variables_make_the_profile_place_the_tables_elsewhere_is_an_override(load, job, env, serves):
    (job.project / "profiles.yml").write_text(
        "tiny:\n  outputs:\n    path:\n      type: duckdb\n      threads: \"{{ env_var('THREADS') }}\"\n"
        "      path: \"{{ env_var('FILE', 'a') }}\"\n      schema: >-\n        {{ env_var('SCHEMA') }}\n"
        "      attach: [{path: \"{{ env_var('ATTACHED', 'c') }}\"}]\n"
    )
    finish_image(job.project, {})
    own = {"SCHEMA": "dwh", "THREADS": "4"}
    deployed = json.dumps({"variables": own})
    loaded = load(DBT_RUNNER_TRIGGER="gs://bucket/ready", DBT_RUNNER_DEPLOYED=deployed, **own | env)
    assert (bool(loaded.trigger), loaded.override.has_other_place) == (serves, not serves)


@pytest.mark.parametrize(
    ("recorded", "env", "differs"),
    [
        ({"DAY": "1"}, {"DAY": "1", "AREA": "eu", "CLOUD_RUN_JOB": "job"}, ()),
        ({"DAY": 1, "UNREAD": "a"}, {"DAY": "1", "UNREAD": "b"}, ()),
        ({"DAY": "1"}, {"DAY": "2"}, ("DAY",)),
        ({"DAY": "1"}, {"DAY": ""}, ("DAY",)),
        ({}, {"DAY": "2", "AREA": "us"}, ("AREA", "DAY")),
        ({"DAY": None}, {"DAY": "2"}, ()),
        (None, {"DAY": "2"}, ()),
    ],
)
def test_a_run_with_another_value_of_a_variable_that_the_project_reads_is_an_override(
    load, job, recorded, env, differs
):
    (job.project / "models").mkdir(exist_ok=True)
    (job.project / "models/a.sql").write_text("{{ env_var('DAY', 0), env_var('AREA'), env_var('CLOUD_RUN_JOB') }}")
    finish_image(job.project, {"AREA": "eu"})
    loaded = load(DBT_RUNNER_DEPLOYED=json.dumps({"variables": recorded}), DBT_RUNNER_TRIGGER="gs://bucket/go", **env)
    assert (loaded.override.settings, bool(loaded.trigger)) == (differs, not differs)


def test_the_build_refuses_a_profile_that_is_not_on_the_images_record(load, job, monkeypatch):
    finish_image(job.project, {"DBT_PROFILE": "prod", "https_proxy": "http://user:password@proxy"})
    assert b"password" not in (job.project / ".dbt-runner-prepared/image.env").read_bytes()
    check = runpy.run_path(str(ROOT / "cloudrun/image/steps.py"))["check_env_lines"]
    monkeypatch.setattr(os, "environ", {"DBT_PROFILE": "prod"})
    check(job.project, job.project)
    os.environ["DBT_PROFILE"] = "later"
    with pytest.raises(SystemExit, match="sets DBT_PROFILE below"):
        check(job.project, job.project)


def test_a_job_that_is_all_in_its_arguments_serves_its_trigger(load):
    flags = {"select": "a", "target": "prod", "vars": "n: 1"}
    assert load(flags, ("--defer",), DBT_RUNNER_TRIGGER="gs://bucket/ready").trigger


def test_the_flag_wins(load):
    assert load({"target": "flag"}, DBT_TARGET="variable").target == "flag"


def test_the_default_store(load, job):
    assert str(load(DBT_RUNNER_TRIGGER="gs://bucket/a/b").store) == "gs://bucket/_dbt_runner/"
    assert str(load().store) == f"{job.project.as_posix()}/.dbt-runner/"


def test_a_dbt_command_line_keeps_its_meaning():
    typed = ["--no-use-colors", "build", "-s", "a", "b+", "--threads", "4", "--", "--target", "t"]
    assert normalise(typed) == ["build", "--no-use-colors", "-s", "a b+", "--threads", "4", "--target", "t"]


@pytest.mark.parametrize(
    ("args", "env"),
    [(["build", "--", "--select", "a"], {}), (["build", "--select"], {}), (["build"], {"DBT_VARS": "{"})],
)
def test_the_command_refuses_with_run_finished(job, args, env):
    job.new_project({}).drop_trigger()
    run = job.run(*args, **env).expect("refused", 2)
    assert (run.stderr, job.trigger.exists()) == ("", True)


def test_a_var_of_the_image_that_a_run_drops_is_a_one_off(load, job):
    finish_image(job.project, {"DBT_VARS": "region: eu"})
    assert load(DBT_VARS="first: 1", DBT_RUNNER_DEPLOYED='{"vars": {}}').override.vars == ("first", "region")
    with pytest.raises(Refused, match="this run blanks it"):
        load(DBT_VARS="", DBT_RUNNER_DEPLOYED='{"vars": {}}')


def test_a_list_of_triggers_cannot_be_given(load):
    load(DBT_RUN_TRIGGERS="[]")
    with pytest.raises(Refused, match="upload their triggers"):
        load(DBT_RUN_TRIGGERS='["gs://b/a.done"]')


@pytest.mark.parametrize(
    ("one", "other", "do_overlap"),
    [
        ("in/a.done", "in/a.done", True),
        ("in/", "in/deep/a.done", True),
        ("in/eu_*", "in/*.done", True),
        ("*/_READY", "eu/**", True),
        ("**/_SUCCESS", "_SUCCESS", True),
        ("in/a.done", "in/b.done", False),
        ("in/*.done", "in/deep/*.done", False),
        ("in/*.done", "in/*.ok", False),
        ("in/", "inbox/", False),
    ],
)
def test_two_triggers_overlap_if_some_name_matches_both(one, other, do_overlap):
    both = [Location.parse("gs://landing/" + each) for each in (one, other)]
    assert [overlaps(*both), overlaps(*reversed(both))] == [do_overlap] * 2
