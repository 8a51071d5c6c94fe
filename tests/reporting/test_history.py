"""The record of a run, `history` and `report`."""

import json

from runner.reporting.timeline import Span, critical_path, lay_out


def test_a_resumed_request_reads_as_one_whole(job):
    gated = "{{ config(materialized='table') }} select gate.v::int as v from gate, {{ ref('first') }}"
    job.new_project({"models/first.sql": "select 1 as id", "models/gated.sql": gated}).drop_trigger()
    assert job.run("history").stdout.startswith("No runs")
    job.rows("create table gate as select 'shut' as v")
    failed = job.run().expect("failed", 1).finished["run_id"]
    job.rows("update gate set v = '1'")
    resumed = job.run().expect("succeeded", 0).finished["run_id"]
    job.run().expect("idle", 0)

    folder = job.store / "runs" / resumed
    kept = {"status.json", "plan.json", "manifest.json", "run_results.json", "report.html", "triggers"}
    assert {path.name for path in folder.iterdir()} == kept
    from dbt.artifacts.schemas.run import RunResultsArtifact

    results = RunResultsArtifact.read_and_check_versions(str(folder / "run_results.json")).results
    assert {result.unique_id: result.status for result in results} == {
        "model.tiny.first": "success",
        "model.tiny.gated": "success",
    }

    listed = json.loads(job.run("history", "--json").stdout)
    assert [(run["run_id"], run["outcome"], run["reused"]) for run in listed] == [
        (resumed, "succeeded", 1),
        (failed, "failed", 0),
    ]
    assert job.run("history").stdout.splitlines()[2].endswith("gated")

    page = job.folder / "page.html"
    job.run("report", "--output", page)
    assert "an earlier attempt built it" in page.read_text()
    (job.store / "runs" / failed / "report.html").unlink()
    job.run("report", failed, "--output", page)
    assert all(words in page.read_text() for words in ("1 failure", "models/gated.sql", "select gate.v::int"))
    mistyped = job.run("report", failed[:-1])
    assert (mistyped.code, f"Did you mean {failed}" in mistyped.stderr) == (2, True)


def test_history_reads_no_more_with_ten_thousand_runs(job, gcs):
    job.new_project({}).env["DBT_RUNNER_STORE"] = "gs://landing"
    run_id = job.run(DBT_RUNNER_WAIT="soon").expect("refused", 2).finished["run_id"]
    (entry,), calls = gcs.names("history/"), []
    for number in range(10_000):
        gcs.put(f"history/9{number:012}-older.json", gcs.get(entry).replace(run_id.encode(), b"damaged"))
        if number in (99, 9_999):
            gcs.requests.clear()
            assert [run["run_id"] for run in json.loads(job.run("history", "--json").stdout)] == [run_id]
            calls.append(len(gcs.requests))
    assert calls[0] == calls[1]


def test_the_critical_path_follows_waits_and_not_threads():
    spans = {"model.p.a": (0, 2), "model.p.long": (0, 5), "test.p.a": (2, 4), "model.p.b": (4, 6), "model.p.z": (6, 7)}
    parents = {"test.p.a": ["model.p.a"], "model.p.b": ["model.p.a"]}
    spans = {node: Span(*times) for node, times in spans.items()}
    assert critical_path(spans, parents) == ["model.p.a", "test.p.a", "model.p.b"]


def test_the_critical_path_passes_through_a_reused_node_and_does_not_show_it():
    def result(start, seconds, **more):
        return {"status": "success", "started_at": start, "seconds": seconds} | more

    nodes = {"model.p.a": result(0, 2), "model.p.view": result(2, 1, reused_from="r"), "model.p.b": result(3, 2)}
    nodes |= {"model.p.long": result(0, 3), "seed.p.left": result(0, 9, status="no-op")}
    timeline = lay_out(nodes, {"model.p.view": ["model.p.a"], "model.p.b": ["model.p.view"]}, [], 1)
    assert [bar.node for bar in timeline.critical_path] == ["model.p.a", "model.p.b"]
    assert (timeline.seconds, len(timeline.lanes["thread 1"])) == (5, 3)
