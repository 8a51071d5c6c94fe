"""Stores that a release wrote are read whole, and a job carries on from them."""

import json

import pytest

from runner.coordination.lease import Holder
from runner.migrate import stores as format1
from runner.project.plan import Plan
from runner.reporting.archive import TriggerCopies
from runner.reporting.status import RunStatus, RunSummary
from runner.reporting.trends import Samples
from runner.state.completion import Completion
from tests.migrate.fixtures import losses
from tests.migrate.format1 import NAMES, pretend_same_versions, restore

TYPES = {
    "lock.json": Holder,
    "history/*.json": RunSummary,
    "trends/*.json": Samples,
    "runs/*/status.json": RunStatus,
    "runs/*/plan.json": Plan,
    "runs/*/triggers/*.json": TriggerCopies,
    "*/*/progress.json": format1.Progress,
    "triggers/*/complete.json": Completion,
    "requests/*/complete.json": Completion,
    "batches/*.json": format1.Debt,
    "baselines/*/complete.json": format1.Baseline,
    "baselines/*/touched.json": format1.Touched,
}
# A retry plans again, so the plan that a request kept is not read.
UNREAD = ("runs/*/run_results.json", "triggers/*/plan.json", "requests/*/plan.json")
# The ledger needs no note of what the next baseline would hold.
DROPPED = {Plan: ["/next_baseline"]}
ADVICE = {
    "success": "Nothing to do until a trigger arrives",
    "half_done_trigger": "the next execution resumes",
    "half_done_run_key": "a job with no trigger builds whenever it is started",
    "complete_run_key": "a job with no trigger builds whenever it is started",
    "held": "The trigger is held",
    "owed_batches": "the next execution resumes",
    "baseline": "a job with no trigger builds whenever it is started",
}


@pytest.mark.parametrize("name", NAMES)
def test_every_document_loads_and_loses_nothing(job, gcs, name):
    restore(name, job, gcs)
    for path, kind, lost in losses(job.store, TYPES, UNREAD):
        assert lost == DROPPED.get(kind, []), path


@pytest.mark.parametrize("name", NAMES)
def test_history_report_and_status(job, gcs, name):
    facts = restore(name, job, gcs)
    pretend_same_versions(job)
    page, first = job.folder / "page.html", facts["runs"][0]["run_id"]
    # So that the page is made from the stored status and plan.
    (job.store / "runs" / first / "report.html").unlink()
    commands = ["history", "--json"], ["report", first, "--output", page], ["status"]
    history, report, status = (run.wait() for run in [job.start(*command) for command in commands])
    assert [run.code for run in (history, report, status)] == [0, 0, 0], history.stderr + report.stderr + status.stderr

    listed = [{key: run[key] for key in ("run_id", "outcome")} for run in json.loads(history.stdout)]
    assert listed[::-1] == facts["runs"]
    assert all(model.stem in page.read_text() for model in job.project.glob("models/*.sql"))
    assert all(f"gs://landing/{trigger}" in status.stdout for trigger in facts["triggers"])
    assert ADVICE[name] in status.stdout


def test_a_half_done_request_carries_on_and_appends_nothing_twice(job, gcs):
    restore("half_done_trigger", job, gcs)
    job.rows("update gate set v = '1'")
    job.run().expect("succeeded", 0)
    assert (job.rows("from log"), job.rows("from gated"), gcs.names("in/")) == ([(1,)], [(1, 1)], [])
