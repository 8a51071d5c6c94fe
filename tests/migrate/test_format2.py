"""Stores that release 0.2 wrote are read whole, and a job carries on from them."""

import json

import pytest

from runner.coordination.lease import Holder
from runner.coordination.pushes import Newest
from runner.coordination.tickets import Board
from runner.project.plan import Plan
from runner.project.pull_request import Findings
from runner.records import Record
from runner.reporting.archive import TriggerCopies
from runner.reporting.history import HistoryEntry
from runner.reporting.overview.document import Overview
from runner.reporting.status import RunStatus
from runner.reporting.trends import Samples
from runner.state.attempts import State
from runner.state.completion import Completion
from tests.migrate.fixtures import losses, open_gate
from tests.migrate.format2 import NAMES, restore
from tests.migrate.format2.remake import BACKLOG
from tests.worker.tables import counts, reused, values

TYPES = {
    "lock.json": Board,
    "leases/*.json": Holder,
    "ledger/*.json": Record,
    "history/*.json": HistoryEntry,
    "trends/*.json": Samples,
    "overview.json": Overview,
    "runs/*/status.json": RunStatus,
    "runs/*/plan.json": Plan,
    "runs/*/triggers/*.json": TriggerCopies,
    "*/*/attempts.json": State,
    "*/*/complete.json": Completion,
    "newest.json": Newest,
    "findings.json": Findings,
}
UNREAD = ("runs/*/run_results.json",)
# What the release noted of a backlog's parts. The tests of the rows show whether a run can do without it.
MAY_DROP = {Completion: {"/backlog", "/followed_another"}}


@pytest.mark.parametrize("name", NAMES)
def test_every_document_loads_and_loses_nothing(job, gcs, name):
    restore(name, job, gcs)
    for store in (job.store, *job.folder.glob("ci/pull-requests/*")):
        for path, kind, lost in losses(store, TYPES, UNREAD):
            assert set(lost) <= MAY_DROP.get(kind, set()), path


@pytest.mark.parametrize("name", ["success", "backlog"])
def test_history_report_and_status(job, gcs, name):
    facts = restore(name, job, gcs)
    page, (run,) = job.folder / "page.html", facts["runs"]
    # So that the page is made from the stored status and plan.
    (job.store / "runs" / run["run_id"] / "report.html").unlink()
    commands = ["history", "--json"], ["report", run["run_id"], "--output", page], ["status"]
    history, report, status = (job.run(*command) for command in commands)
    assert [run.code for run in (history, report, status)] == [0, 0, 0], history.stderr + report.stderr + status.stderr
    assert [{key: each[key] for key in run} for each in json.loads(history.stdout)] == [run]
    assert "log" in page.read_text()
    assert ("Nothing to do" in status.stdout) == (name == "success")


def test_after_a_success_only_a_new_upload_appends_and_the_ancestors_are_built_once_more(job, gcs):
    restore("success", job, gcs)
    job.run().expect("idle", 0)
    for expected in (set(), {"staged", "orders", "t:has_ids"}):
        gcs.put("ready")
        assert reused(job.run().expect("succeeded", 0)) == expected
    assert (counts(job, "orders", "log", "gated"), gcs.names("ready")) == ([1, 3, 3], [])


def test_a_half_done_request_builds_only_what_failed(job, gcs):
    restore("half_done_append", job, gcs)
    open_gate(job)
    assert reused(job.run().expect("succeeded", 0)) == {"staged", "orders", "t:has_ids", "log", "loads"}
    assert (counts(job, "log", "gated", "loads"), gcs.names("in/")) == ([1, 1, 2], [])


def test_a_new_upload_to_a_half_done_request_is_appended_and_the_old_ones_are_not(job, gcs):
    restore("half_done_append", job, gcs, age=3 * 86400)
    open_gate(job)
    gcs.put("in/c.done")
    job.run().expect("succeeded", 0)
    assert job.rows("select parse_filename(file, true) from loads order by 1") == [("a",), ("b",), ("c",)]


def test_a_half_done_run_key_appends_nothing_twice(job, gcs):
    restore("half_done_run_key", job, gcs)
    open_gate(job)
    assert reused(job.run().expect("succeeded", 0)) == {"staged", "orders", "t:has_ids", "log"}
    assert counts(job, "log", "gated") == [1, 1]


@pytest.mark.parametrize("name", ["backlog", "backlog_full_refresh", "backlog_two_feeds"])
@pytest.mark.thorough
def test_the_rest_of_a_backlog_is_served_with_no_row_lost_or_doubled(job, gcs, name):
    restore(name, job, gcs)
    open_gate(job)
    job.run().expect("succeeded", 0)
    files = [f"gs://landing/{each}" for each in ["early/ready"] * ("feeds" in name) + BACKLOG]
    tables = "loads", "picky", "through", "merged"
    assert counts(job, *tables, "log") == [len(files)] * len(tables) + [1]
    for table in tables:
        assert [file for (file,) in job.rows(f"from {table} order by 1")] == files, table
    assert (values(job, "total"), gcs.names("in/")) == ([len(files)], [])


@pytest.mark.parametrize("age", [60, 3 * 86400])
def test_owed_batches_are_built(job, gcs, age):
    restore("owed_batches", job, gcs, age)
    job.rows("update events set v = '1'")
    job.run().expect("succeeded", 0)
    assert job.rows("select year(ts) from yearly order by 1") == [(2020,), (2021,), (2022,)]


@pytest.mark.thorough
def test_a_pull_request_is_built_once_more_and_cleaning_drops_its_tables(job, gcs):
    restore("pull_request", job, gcs)
    # A week after its last check, a dataset is anyone's to drop.
    job.rows("update dbt_pr_7__main._dbt_runner set expires = epoch(now())::int + 3600")
    checks = [job.run("ci", "--pr", "7").expect("succeeded", 0) for _ in range(2)]
    assert list(map(reused, checks)) == [set(), {"orders", "log", "gated"}]
    assert counts(job, "orders", "log", "dbt_pr_7__main.orders", "dbt_pr_7__main.log") == [1, 1, 2, 3]
    job.run("ci", "--pr", "7", "--clean").expect("succeeded", 0)
    assert job.rows("select distinct schema_name from duckdb_tables()") == [("main",)]
