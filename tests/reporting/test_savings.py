"""What people are told about reuse."""

import json
import re

import msgspec

from runner.project.plan import has_run
from runner.reporting.node_log import success_message
from runner.reporting.status import RunSummary

TABLE = "{{ config(materialized='table') }} "


def test_a_second_run_says_what_it_saved_and_which_column_kept_it_from_saving_more(job):
    job.new_project(
        {
            "models/part.sql": "{{ config(materialized='ephemeral') }} select 1 as id",
            "models/plain.sql": TABLE + "select id from {{ ref('part') }}",
            "models/stamped.sql": TABLE + "select 1 as id, current_timestamp as loaded_at",
            "models/mart.sql": TABLE + "select id from {{ ref('plain') }} join {{ ref('stamped') }} using (id)",
        }
    ).env["DBT_SELECT"] = "mart"
    first = job.run().expect("succeeded", 0).finished
    assert (first["saved_seconds"], "saved" in first["message"]) == (0, False)

    text = job.run(DBT_RUNNER_LOG_FORMAT="text").stdout
    assert "reused  model plain (it is current)" in text
    assert re.search(r"model stamped \(.*current_timestamp", text) and "selection names it" not in text
    assert "Built 2 nodes, reused 1. Reuse saved" in text and "inlined model part" in text
    assert "AUDIT_COLUMNS" not in text

    second = json.loads(job.run("history", "--json").stdout)[0]
    folder = job.store / "runs" / second["run_id"]
    plain = json.loads((folder / "status.json").read_bytes())["nodes"]["model.tiny.plain"]
    assert (second["saved_seconds"], second["audit_candidates"]) == (plain["saved_seconds"], {"loaded_at": 1})
    page = (folder / "report.html").read_text()
    timed, _, rest = page.partition('id="timeline"')[2].partition('id="reused"')
    assert ("stamped" in timed, "plain" in timed) == (True, False)
    assert all(words in rest for words in (first["run_id"], "it is current", "the selection names it"))
    columns = rest.partition('id="audit-candidates"')[2].partition('id="nodes"')[0]
    assert all(words in columns for words in ("<td>loaded_at</td><td>1</td>", "frozen", "a ticket's age"))
    assert (second["counts"], "part" in timed, ">inlined<" in rest) == ({"success": 3}, False, True)
    assert "tiny.part" not in (job.store / "overview.json").read_text()
    (trends,) = job.store.glob("trends/*.json")
    assert [len(json.loads(trends.read_bytes())["nodes"][f"model.tiny.{name}"]) for name in ("plain", "mart")] == [1, 2]


def test_an_ephemeral_model_that_compiles_has_not_run():
    assert not has_run({"status": "success", "is_ephemeral": True})
    assert has_run({"status": "error", "is_ephemeral": True})


def test_only_what_ran_is_counted_as_built():
    run = {"run_id": "r", "job": None, "started_at": "", "outcome": "running", "failed": [], "report": None}
    run |= dict.fromkeys(["bytes_billed", "slot_ms", "estimated_usd", "request_bytes_billed"], 0)
    run |= {"counts": {"success": 5, "no-op": 1}, "reused": 3, "saved_bytes": 10**12, "saved_seconds": 90}
    assert success_message(msgspec.convert(run, RunSummary), 0) == (
        "Built 2 nodes, reused 3, left 1 alone. Reuse saved 1 TB ($5.68) and 1 min 30 s."
    )
