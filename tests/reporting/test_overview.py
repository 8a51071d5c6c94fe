"""All jobs at a glance: `status`, `history --job` and `report --all`."""

import json
import re

import msgspec
import pytest

from runner.execution import Execution
from runner.logs.masking import Mask
from runner.reporting.history import HistoryEntry
from runner.reporting.overview.document import MOST_JOBS, Overview
from runner.reporting.pages import render_report
from runner.reporting.status import RunStatus
from runner.settings.options import RawSettings
from runner.settings.work import describe_work
from tests.migrate.format1 import restore
from tests.rig.past_runs import Past, six_jobs

SUMMARY = {"run_id": "r", "job": "j", "started_at": "2026-01-01T00:00:00.000Z", "outcome": "failed", "counts": {}}
SUMMARY |= {"reused": 0, "failed": [], "bytes_billed": 0, "slot_ms": 0, "estimated_usd": 0, "request_bytes_billed": 0}
SUMMARY |= {"report": "https://storage.cloud.google.com/b/runs/runs/r/report.html", "task_attempt": 0}


def rows(shown):
    """The cells of `status`'s table, by job."""
    table = shown.split("\n\n")[1].splitlines()[1:]
    return {cells[0]: cells[1:] for cells in (re.split("  +", line) for line in table)}


def test_a_real_failure_shows_in_status_and_on_the_stored_page(job):
    job.new_project({"models/first.sql": "select 1 as id", "models/hunter2.sql": "select no from {{ ref('first') }}"})
    job.env |= {"DBT_ENV_SECRET_X": "hunter2", "DBT_SELECT": "hunter2 first"}
    run_id = job.run().expect("failed", 1).finished["run_id"]
    shown = job.run("status").stdout
    assert rows(shown) == {"***** first": ["failed <1 min ago", "none in 1 run", run_id]}
    assert all(words in shown for words in ("Trouble:  ***** first: ", "Running:  nothing", "Lock:     free"))
    page = (job.store / "overview.html").read_text()
    assert all(words in page for words in ("1 of 1 job needs attention", "<td>first", f">{run_id}</a>"))
    assert "hunter2" not in page + (job.store / "overview.json").read_text()
    assert (job.store / "overview.html").as_uri() in (job.store / "runs" / run_id / "report.html").read_text()


def test_status_needs_only_a_store(job):
    job.env["DBT_PROJECT_DIR"] = None
    assert "No runs are recorded" in job.run("status").stdout
    past = Past(job.store)
    six_jobs(past)
    past.run("stuck", "all models", 86400 * 3.5)
    for number in range(70):
        past.run("stuck", "all models", 570 * (number + 1), "held")
    done = job.run("status")
    shown = rows(done.stdout)
    assert (done.code, len(shown)) == (0, 7)
    assert shown["dbt-finance (tag:finance, except tag:slow)"][:2] == ["failed 4 h ago", "2 days ago"]
    assert shown["dbt-forecast (selector:weekly)"][:2] == ["killed 33 h ago", "8 days ago"]
    assert shown["stuck (all models)"][:2] == ["held 9 min ago", "3 days ago"]
    assert re.findall(r"Running:  run \S+ of (.*), since", done.stdout) == ["dbt-web (+fct_sessions)"]
    mistaken = job.run("status", "--select", "orders")
    assert (mistaken.code, "has no dbt_project.yml" in mistaken.stderr) == (2, True)


def test_history_finds_a_rare_job_without_reading_a_frequent_one(job, gcs):
    job.env["DBT_RUNNER_STORE"] = "gs://landing"
    past = Past(gcs.put)
    for number in range(1500):
        past.run("often", "tag:hourly", 60 * number)
    rare = [past.run("monthly", work, 86400 * days) for work, days in (("a", 20), ("b", 30), (None, 60))]
    gcs.requests.clear()
    assert [run["run_id"] for run in json.loads(job.run("history", "--json", "--job", " Monthly ").stdout)] == rare
    assert len(gcs.requests) <= 10
    assert [line.split()[4] for line in job.run("history", "--job", "monthly (b)").stdout.splitlines()[1:]] == rare[1:2]
    mistyped = job.run("history", "--job", "montly")
    assert (mistyped.code, "Did you mean monthly?" in mistyped.stderr) == (2, True)


def test_a_store_from_an_earlier_release_shows_its_runs_and_tables(job, gcs):
    restore("held", job, gcs)
    assert [cells[0].split()[0] for cells in rows(job.run("status").stdout).values()] == ["held"]
    assert job.run("report", "--all", "--output", "all.html").code == 0
    assert all(words in (job.folder / "all.html").read_text() for words in ("needs attention", 'id="tables"'))
    assert not (job.store / "overview.json").exists()


@pytest.mark.parametrize(
    ("flags", "env", "work"),
    [
        ({}, {"DBT_VARS": "day: 1"}, "all models"),
        ({"select": " b  a"}, {"DBT_EXCLUDE": "c", "DBT_TARGET": "prod"}, "a b, except c, target prod"),
        ({}, {"DBT_SELECT": "'a b'", "DBT_RUNNER_UPSTREAM": "off"}, "a b, no upstream"),
        ({"select": "a,"}, {"DBT_RESOURCE_TYPES": "test"}, "a,, only test"),
        ({"selector": "daily"}, {"DBT_RUNNER_TRIGGER": "gs://landing/x"}, "selector:daily, trigger gs://landing/x"),
        ({"nodes": "model.p.a"}, {"DBT_RUNNER_TRIGGER": "gs://landing/x", "CLOUD_RUN_JOB": "j"}, "a"),
    ],
)
def test_the_label_of_a_run(flags, env, work):
    assert describe_work(RawSettings(flags, env), Execution.from_environment(env), Mask()) == work


@pytest.mark.parametrize(
    ("command", "arguments", "work"),
    [
        ("test", (), "dbt test a"),
        ("run-operation", ("grant", "--args", "day: 1"), "dbt run-operation grant"),
        ("source freshness", (), "dbt source freshness"),
        ("build", ("--empty",), "a, --empty"),
    ],
)
def test_another_command_is_another_job(command, arguments, work):
    assert describe_work(RawSettings({}, {"DBT_SELECT": "a"}, arguments, command), Execution("r"), Mask()) == work


def test_one_off_selections_push_out_neither_a_failure_nor_another_job():
    overview = Overview()
    runs = [("j", "own", "failed"), ("other", "own", "succeeded"), *(("j", str(n), "succeeded") for n in range(300))]
    for number, (job, work, outcome) in enumerate(runs):
        fields = {"job": job, "work": work, "finished_at": f"2026-01-01T00:00:00.{number:03}Z"}
        overview.add_run(str(number), msgspec.convert(SUMMARY | fields, HistoryEntry), outcome)
    overview.forget_the_old()
    kept = {row.job for row in overview.jobs.values()}
    assert len(kept) == MOST_JOBS and {("j", "own"), ("other", "own")} <= kept


def test_the_report_shows_steps_and_freshness_and_links_onward():
    step = {"status": "success", "started_at": 0, "seconds": 1, "thread": "main"}
    nodes = {"step.after_1.docs generate": {"status": "skipped"}, "model.p.a": {"status": "skipped"}}
    nodes |= {"step.before_1.run-operation stage_sources": step, "source.p.shop.orders": {"status": "runtime error"}}
    nodes |= {"source.p.shop.users": {"status": "warn", "message": "It is 3 h old."}}
    fields = {"nodes": nodes, "fingerprint": None, "target": None, "docs": "/store/docs/index.html"}
    page = render_report(msgspec.convert(SUMMARY | fields, RunStatus), {}, {})
    assert 'href="https://storage.cloud.google.com/b/runs/overview.html"' in page
    assert 'href="file:///store/docs/index.html"' in page
    kinds = re.findall(r'<td>[^<]* <span class="dim">([^<]*)', page.partition("All nodes")[2])
    assert kinds == ["step", "source freshness", "source freshness", "model", "step"]
    assert '<b>shop.orders</b> <span class="dim">source freshness, runtime error' in page
    assert all(
        words in page for words in ("1 failure", "1 warning", "run-operation stage_sources", ">hooks and steps<")
    )
