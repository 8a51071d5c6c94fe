"""Several triggers that must all be there, and the markers that start the next job."""

import json

import pytest

from runner import settings
from runner.coordination.lock import lease_name
from runner.execution import Execution
from runner.outcome import Refused
from runner.records import digest
from runner.run.services import Services
from runner.settings.options import RawSettings
from runner.state.request import trigger_folder
from runner.store.markers import tokens_in

A, B, NEXT = "gs://landing/a/_READY", "gs://partner/b/*.done", "gs://landing/next/a.done"


@pytest.fixture
def job(job):
    return job.new_project({"models/one.sql": "select '{{ env_var(\"DBT_RUN_TRIGGERS\") }}' as uris"})


@pytest.fixture
def load(job):
    def load(trigger=None, marker=None, flags=(), command="build", **env):
        lists = {"DBT_RUNNER_TRIGGER": trigger, "DBT_RUNNER_NEXT_TRIGGER": marker}
        env |= {name: json.dumps(value) if isinstance(value, list) else value for name, value in lists.items()}
        return settings.load(RawSettings(dict(flags), job.environment(**env), command=command), Execution("run"))

    return load


def test_spellings_of_a_list_are_one_job(load):
    assert load([A, B]).trigger == load([B, f" {A} ", B]).trigger != load(A).trigger
    for one in (load(A), load([A]), load([A, A])):
        assert (lease_name(one), trigger_folder(one.trigger)) == (f"leases/{digest(A)}.json", f"triggers/{digest(A)}")
    assert str(load([A, "gs://landing/b/"], DBT_RUNNER_STORE=None).store) == "gs://landing/_dbt_runner/"


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ({"trigger": [A, B], "DBT_RUNNER_STORE": None}, "Set DBT_RUNNER_STORE"),
        ({"trigger": [A, "local"], "DBT_RUNNER_STORE": None}, "Set DBT_RUNNER_STORE"),
        ({"trigger": f"{A},{B}"}, "as a JSON list"),
        ({"trigger": str([A, B])}, "with double quotes"),
        ({"trigger": [A, " "]}, "blank name"),
        ({"trigger": [A, "gs://state/x/ready"], "DBT_RUNNER_STORE": "gs://state/x"}, "inside the store"),
        ({"trigger": A, "marker": [NEXT, A]}, "own trigger"),
        ({"trigger": [A, B], "marker": "gs://partner/b/x.done"}, "own trigger"),
        ({"trigger": "gs://landing/", "marker": NEXT}, "own trigger"),
        ({"marker": NEXT, "DBT_RUNNER_STORE": "gs://landing/next"}, "inside a store"),
        ({"marker": B}, "wildcard or a folder"),
        ({"marker": "gs://landing/next/"}, "wildcard or a folder"),
        ({"marker": "gs://landing/orders.csv"}, "refuse as data"),
        ({"marker": NEXT, "command": "test"}, "as --next-trigger"),
    ],
)
def test_what_is_refused_before_the_run(load, given, words):
    with pytest.raises(Refused, match=words):
        load(**given)


@pytest.mark.parametrize(
    ("trigger", "select", "is_own"),
    [([A, B], "a", True), ([A, B], "b", False), (A, "b", False), (None, "a", True), (None, "b", False)],
)
def test_only_the_jobs_own_selection_takes_its_feeds_and_starts_the_next_job(load, trigger, select, is_own):
    loaded = load(trigger, NEXT, DBT_SELECT=select, DBT_RUNNER_DEPLOYED=json.dumps({"trigger": [B, A], "select": "a"}))
    assert (bool(loaded.trigger), bool(loaded.next_triggers)) == (is_own and bool(trigger), is_own)


def test_an_object_that_two_triggers_match_counts_for_both_and_is_listed_once(job, load):
    triggers = Services().triggers(load([f"{job.trigger.parent}/", str(job.trigger)]))
    job.trigger.with_name("other").touch()
    assert list(map(str, triggers.missing(triggers.pending()))) == [str(job.trigger)]
    job.trigger.touch()
    pending = triggers.pending()
    assert (len(pending), triggers.missing(pending)) == (2, [])
    triggers.consume(pending)
    assert not list(job.trigger.parent.iterdir())


def test_two_feeds_in_two_buckets_start_a_job_that_starts_another(job, gcs):
    gcs.buckets["partner"] = {}
    flags = ("--trigger", A, "--trigger", B)
    markers = ("--next-trigger", NEXT, "--next-trigger", str(job.trigger))
    gcs.put("a/_READY", b"go")
    assert job.run("build", *flags, *markers).expect("idle", 0).finished["message"].startswith(f"No trigger at {B}.")
    assert f"Missing:  {B}" in job.run("status", *flags).stdout

    gcs.put("b/1.done", bucket="partner")
    gcs.put("next/a.done", b"x" * 20_000)
    assert "looks like data" in job.run("build", *flags, *markers).expect("error", 3).finished["message"]
    assert (len(gcs.get("next/a.done")), gcs.names("a/")) == (20_000, ["a/_READY"])

    gcs.put("next/a.done", b"from yesterday")
    job.run("build", *flags, *markers).expect("succeeded", 0)
    assert json.loads(job.rows("from one")[0][0]) == [A, "gs://partner/b/1.done"]
    assert (gcs.names(), gcs.names(bucket="partner")) == (["next/a.done"], [])
    assert tokens_in(job.trigger.read_bytes())


def test_a_run_without_real_data_starts_no_job(job):
    run = job.run("build", "--empty", DBT_RUNNER_NEXT_TRIGGER=job.trigger).expect("succeeded", 0)
    assert (job.trigger.exists(), "built no real data" in run.events("trigger")[0]["message"]) == (False, True)
