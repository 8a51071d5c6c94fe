"""Steps, several triggers and `next` in the Terraform module."""

import json
import re

import pytest

from tests.slow.tofu import Tofu, copy_module
from tests.slow.tools import settings_of

BASE = {"project": "demo-project", "dataset": "analytics"}
STAGE = """run-operation stage --args '{"note": "a, <b> $HOME"}'"""
JOBS = {
    "orders": {
        "select": "tag:orders",
        "trigger": ["gs://landing/orders/_READY", "gs://partner/rates/*.done"],
        "on_upload": True,
        "before": [STAGE, " dbt source freshness "],
        "after": "docs generate\r\n\r\n# Last\r\nrun-operation\\\r\ngrant_all\r\n",
        "next": ["gs://markers/marts/orders.done", "audit"],
    },
    "crm": {"select": "tag:crm", "schedule": "0 6 * * *", "next": "gs://markers/marts/crm.done", "before": []},
    "marts": {"trigger": ["gs://markers/marts/orders.done", "gs://markers/marts/crm.done"], "next": "export"},
    "audit": {"trigger": ["gs://markers/audit/"], "next": "gs://far/a/audit.ok"},
    "export": {"trigger": "gs://exports/_READY", "next": "gs://far/a/export.ok"},
    "polled": {"trigger": "gs://far/**/*.ok", "on_upload": False, "schedule": "0 * * * *"},
}


@pytest.fixture(scope="module")
def tofu(tmp_path_factory):
    return Tofu(copy_module(tmp_path_factory.mktemp("chains") / "module")).init()


@pytest.fixture(scope="module")
def plan(tofu):
    return tofu.plan(tofu.given(BASE | {"jobs": JOBS}))


def started_by(plan, uri):
    if uri.split("/")[2] not in plan.all("eventarc_trigger", "upload"):
        return []
    routes = [route for route in plan.workflow_data("upload") if re.search(route["pattern"], uri)]
    return [re.search(r"dbt-runner-(\w+):run", route["url"])[1] for route in routes]


def test_steps_and_triggers_reach_the_job_whole(plan):
    env = plan.env("orders")
    assert json.loads(env["DBT_RUNNER_BEFORE"]) == [STAGE, "source freshness"]
    assert json.loads(env["DBT_RUNNER_AFTER"]) == ["docs generate", "run-operation grant_all"]
    assert json.loads(env["DBT_RUNNER_TRIGGER"]) == JOBS["orders"]["trigger"]
    assert json.loads(env["DBT_RUNNER_DEPLOYED"])["trigger"] == JOBS["orders"]["trigger"]
    assert plan.env("audit")["DBT_RUNNER_TRIGGER"] == "gs://markers/audit/"
    assert json.loads(plan.env("crm")["DBT_RUNNER_DEPLOYED"])["select"] == "tag:crm"


@pytest.mark.parametrize(
    ("job", "markers"),
    [
        ("orders", {"gs://markers/marts/orders.done": ["marts"], "gs://markers/audit/orders.done": ["audit"]}),
        ("crm", {"gs://markers/marts/crm.done": ["marts"]}),
        ("marts", {"gs://exports/_READY": ["export"]}),
        ("export", {"gs://far/a/export.ok": []}),
    ],
)
def test_a_marker_can_be_written_and_starts_the_next_job(plan, job, markers):
    text = plan.env(job)["DBT_RUNNER_NEXT_TRIGGER"]
    assert {uri: started_by(plan, uri) for uri in (json.loads(text) if text[0] == "[" else [text])} == markers
    for uri in markers:
        assert f"run storage.objectUser bucket {uri.split('/')[2]}" in plan.grants()


@pytest.mark.parametrize(("job", "steps", "triggers", "markers"), [("orders", 4, 2, 2), ("crm", 0, 0, 1)])
def test_the_runner_reads_it_all_and_another_selection_starts_no_job(plan, job, steps, triggers, markers):
    own, once = settings_of(plan.env(job)), settings_of(plan.env(job) | {"DBT_SELECT": "other"})
    assert len(own.before + own.after) == steps and len(own.next_triggers) == markers
    assert len(own.trigger.locations if own.trigger else ()) == triggers
    assert (once.trigger, once.next_triggers) == (None, ())


def test_each_of_several_triggers_starts_the_job(plan):
    assert started_by(plan, "gs://landing/orders/_READY") == started_by(plan, "gs://partner/rates/a.done") == ["orders"]
    assert {f"invoke run.invoker job dbt-runner-{job}" for job in JOBS} <= set(plan.grants())
    buckets = {"landing", "partner", "markers", "exports", "far"}
    assert {f"run storage.objectUser bucket {bucket}" for bucket in buckets} <= set(plan.grants())
    assert set(plan.all("storage_bucket", "data")) == buckets


def test_one_plan_names_every_bad_link_and_step(tofu):
    targets = {
        "plain": {},
        "both": {"trigger": ["gs://bkt/both/a", "gs://bkt/both/b"]},
        "pattern": {"trigger": "gs://bkt/pattern/*.done"},
        "prefix": {"trigger": "gs://bkt/prefix/"},
        "shared": {"trigger": "gs://bkt/shared"},
        "asleep": {"trigger": "gs://bkt/asleep", "on_upload": False},
        "to-ring": {"next": "gs://bkt/ring0"},
    }
    cases = [
        ({"next": "nobody"}, "next names nobody, which is not a job"),
        ({"next": "plain"}, "next names plain, which has no trigger"),
        ({"next": "both"}, "next names both, which waits for several triggers"),
        ({"next": "pattern"}, "next names pattern, which stands for many objects"),
        ({"next": "gs://bkt/prefix/"}, "next names gs://bkt/prefix/, which stands for many objects"),
        ({"next": "gs://bkt/prefix/.a"}, "next names gs://bkt/prefix/.a, which the runner would not take"),
        ({"next": "gs://bkt/prefix/a.csv"}, "next names gs://bkt/prefix/a.csv, which the runner would not take"),
        ({"next": "gs://bkt/typo"}, "next names gs://bkt/typo, which no job's trigger matches"),
        ({"next": "shared"}, "next names shared, which another job starts too"),
        ({"next": ["shared"]}, "next names shared, which another job starts too"),
        ({"next": "asleep"}, "next names asleep, which nothing would start"),
        ({"trigger": "gs://bkt/self/", "next": "gs://bkt/self/a"}, "next names gs://bkt/self/a, which leads back"),
        ({"next": {"both": "a"}}, "next must be a string or a list"),
        ({"before": "build"}, "before takes only"),
        ({"before": ["run-operation"]}, "before takes only"),
        ({"after": "docs generate\nrm -rf /"}, "after takes only"),
        ({"after": ["docs generate", " "]}, "after must be a string or a list"),
        ({"after": [["docs generate"]]}, "after must be a string or a list"),
        ({"before": "source freshness", "env": {"DBT_RUNNER_BEFORE": "a"}}, "DBT_RUNNER_BEFORE is set by this module"),
        ({"env": {"DBT_RUNNER_NEXT_TRIGGER": "gs://bkt/a"}}, "DBT_RUNNER_NEXT_TRIGGER is set by this module"),
        ({"trigger": []}, "trigger is an empty list"),
        ({"trigger": ""}, "trigger must be a string or a list"),
        ({"trigger": ["gs://bkt/one", None]}, "trigger must be a string or a list"),
        ({"trigger": ["gs://bkt/two", "bkt/three"]}, "trigger must be gs://"),
        ({"trigger": ["gs://bkt/four", "gs://bkt/five.csv"]}, "trigger names data"),
    ]
    jobs = {f"j{index}": job for index, (job, _) in enumerate(cases)}
    expected = [f"jobs.j{index}: {start}" for index, (_, start) in enumerate(cases)]
    jobs |= {f"ring{i}": {"trigger": f"gs://bkt/ring{i}", "next": f"gs://bkt/ring{(i + 1) % 9}"} for i in range(9)}
    expected += [f"jobs.ring{i}: next names gs://bkt/ring{(i + 1) % 9}, which leads back" for i in range(9)]
    jobs["twice"] = {"trigger": ["gs://bkt/twice/", "gs://bkt/twice/a"]}
    expected += [f"jobs.twice: trigger overlaps jobs.twice.trigger[{i}]" for i in (0, 1)]

    (error,) = tofu.errors(BASE | {"jobs": jobs | targets})

    assert [start for start in expected if start not in error] == []
    assert len(error.splitlines()) == len(expected), error
