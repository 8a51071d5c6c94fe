"""Steps around the build, and dbt's other commands."""

import json

from tests.worker.tables import APPEND, TABLES, counts, models, ref, reused, source, values

MACROS = """
{% macro send(text) %}{% do run_query(text) %}{% endmacro %}
{% macro stage() %}{% do run_query("create or replace table feed as from landing") %}{% endmacro %}
{% macro check() %}{% do run_query("select error('closed') from gate where shut") %}{% endmacro %}
{% macro note() %}
  {% do run_query("create or replace table seen as select '%s %s' as v" % (flags.WHICH, flags.FULL_REFRESH)) %}
{% endmacro %}
"""
LIMITS = "loaded_at_field: ts, freshness: {warn_after: {count: 1, period: hour}, error_after: {count: 1, period: day}}"
SOURCES = f"sources: [{{name: raw, schema: main, config: {{{LIMITS}}}, tables: [{{name: feed}}, {{name: other}}]}}]"
NOW = "now() at time zone 'utc'"


def feeds(job, settings="", **more):
    job.rows(f"create table landing as select 1 as v, {NOW} as ts; create table gate as select false as shut")
    job.rows("create table feed as from landing; create table other as select 1 as v, timestamp '2001-01-01' as ts")
    files = models(total=f"select sum(v) as v from {source('feed')}", apart=f"select v from {source('other')}", **more)
    job.new_project({**files, "macros/steps.sql": MACROS, "models/sources.yml": SOURCES}, TABLES + settings)
    job.env["DBT_SELECT"] = "total"
    return job


def kept(job, run, name):
    return json.loads((job.store / "runs" / run.finished["run_id"] / name).read_text())


def test_a_stale_source_stops_the_build_and_a_late_one_warns(job):
    feeds(job).drop_trigger()
    job.env["DBT_RUNNER_BEFORE"] = "run-operation stage\nsource freshness\nrun-operation note"
    job.rows("update landing set ts = ts - interval 2 day")
    failed = job.run("build", "--full-refresh").expect("failed", 1)
    assert failed.statuses == {"run-operation stage": "success", "raw.feed": "error", "source freshness": "error"}
    assert "raw.feed" in failed.finished["message"]
    assert job.trigger.exists() and not job.rows("from duckdb_tables() where table_name in ('total', 'seen')")
    assert [each["status"] for each in kept(job, failed, "sources.json")["results"]] == ["error"]

    job.rows(f"update landing set v = 5, ts = {NOW} - interval 2 hour")
    late = job.run("build", "--full-refresh").expect("succeeded", 0)
    assert late.finished["counts"] == {"success": 1, "warn": 1}
    assert late.finished["message"].startswith("Built 1 node, ran 3 steps, checked 1 source, with 1 warning.")
    assert values(job, "total", "seen") == [5, "run-operation False"]


def test_a_failed_step_after_is_retried_without_building_unless_a_step_has_loaded_other_rows(job):
    feeds(job, log=APPEND + f"from {ref('total')}", by_name="select v from feed").drop_trigger()
    job.env |= {"DBT_RUNNER_BEFORE": "run-operation stage", "DBT_RUNNER_AFTER": "run-operation check"}
    job.env["DBT_SELECT"] = "total log by_name"
    job.rows("update gate set shut = true")
    assert "closed" in job.run().expect("failed", 1).finished["message"]
    assert reused(job.run().expect("failed", 1)) == {"total", "by_name", "log"} and job.trigger.exists()

    # The append can be neither repeated nor left as it is.
    job.rows("update gate set shut = false; update landing set v = 7")
    assert job.run().expect("failed", 1).statuses["log"] == "error"
    assert values(job, "total", "by_name", "log") == [7, 7, 1]
    assert reused(job.run("build", "--force").expect("succeeded", 0)) == {"total", "by_name", "log"}
    assert (counts(job, "log"), job.trigger.exists()) == ([1], False)


def test_no_step_after_runs_on_a_failed_build_and_an_unknown_macro_is_refused(job):
    feeds(job, broken="select error('no')").env["DBT_RUNNER_AFTER"] = "run-operation note"
    assert job.run(DBT_SELECT="broken").expect("failed", 1).statuses == {"broken": "error"}
    refused = job.run(DBT_RUNNER_BEFORE="run-operation note\nrun-operation stag").expect("refused", 2)
    assert "Did you mean stage" in refused.finished["message"]
    assert not job.rows("from duckdb_tables() where table_name = 'seen'")


def test_the_gate_covers_the_sources_above_a_model_that_is_not_built(job):
    feeds(job, late=f"from {ref('apart')}").env["DBT_RUNNER_BEFORE"] = "source freshness"
    assert job.run("run", "-s", "late").expect("failed", 1).statuses["raw.other"] == "error"
    job.run(DBT_RUNNER_BEFORE="source freshness --select late").expect("refused", 2)


def test_what_is_fresher_is_decided_after_the_steps_and_a_stale_source_warns(job):
    feeds(job).env |= {"DBT_SELECT": "source_status:fresher+", "DBT_RUNNER_BEFORE": "run-operation stage"}
    job.run().expect("succeeded", 0)
    job.rows("update landing set v = 3")
    run = job.run().expect("succeeded", 0)
    assert run.statuses == {
        "run-operation stage": "success",
        "raw.feed": "pass",
        "raw.other": "warn",
        "total": "success",
    }
    assert (values(job, "total"), run.finished["counts"]["warn"]) == ([3], 1)
    assert ", 1 warning" in job.run("status").stdout and "1 warning" in (job.store / "overview.html").read_text()


def test_docs_cover_the_project_and_keep_text_as_text(job):
    text = "select '</script> \"CATALOG.JSON INLINE DATA\" hunter2-secret' as v"
    feeds(job, odd=text).env["DBT_ENV_SECRET_KEY"] = "hunter2-secret"
    job.run("run", DBT_SELECT="apart odd").expect("succeeded", 0)
    secret = json.dumps({"DBT_ENV_SECRET_VAR": 'it\'s "é" zzz-private'})
    run = job.run(DBT_RUNNER_AFTER="docs generate", DBT_VARS=secret).expect("succeeded", 0)
    assert not any("zzz-private" in text for text in job.stored_texts())
    page = (job.store / "docs/index.html").read_text()
    assert run.finished["docs"] == str(job.store / "docs/index.html")
    assert "hunter2-secret" not in page and "'</script>" not in page
    catalog, _ = json.JSONDecoder().raw_decode(page, page.rindex('{"metadata"', 0, page.index("/dbt/catalog/v1")))
    assert set(catalog["nodes"]) == {"model.tiny.apart", "model.tiny.odd", "model.tiny.total"}
    assert len(catalog["sources"]) == 2


def test_dbts_other_commands_select_as_dbt_does(job):
    files = {
        "seeds/codes.csv": "v\n1\n",
        "tests/first.sql": f"select * from {ref('total')}",
        "tests/second.sql": f"select * from {ref('which')} where false",
        "snapshots/s.yml": "snapshots: [{name: s, relation: ref('codes'), config: {unique_key: v, strategy: check, "
        "check_cols: all}}]",
    }
    feeds(job, which=f"select '{{{{ flags.WHICH }}}}' as v from {ref('total')}").write(files).env["DBT_SELECT"] = None
    assert job.run("run", "--select", "which").expect("failed", 1).statuses == {"which": "error"}
    assert job.run("--fail-fast", "run", "-s", "+which").statuses == {"total": "success", "which": "success"}
    assert values(job, "which") == ["run"]
    assert job.run("test").expect("failed", 1).statuses == {"t:first": "fail", "t:second": "pass"}
    assert job.run("seed", "--full-refresh").expect("succeeded", 0).statuses == {"codes": "success"}
    assert job.run("snapshot").expect("succeeded", 0).statuses == {"s": "success"}
    assert job.run("seed", "-s", "total").expect("succeeded", 0).statuses == {}
    assert reused(job.run("build", "-s", "which", "--exclude", "first").expect("succeeded", 0)) == {"total"}


def test_a_step_runs_alone_with_dbts_arguments(job):
    feeds(job, "on-run-end: create or replace table hooked as select 1")
    job.run("run-operation", "send", "--args", "text: create table made as select 4", "--threads", "1").expect(
        "succeeded", 0
    )
    assert values(job, "made") == [4]
    assert job.run("source", "freshness").expect("failed", 1).statuses["raw.other"] == "error"
    job.run("source", "freshness", "-s", "source:raw.feed", "-o", "fresh.json").expect("succeeded", 0)
    assert len(json.loads((job.folder / "fresh.json").read_text())["results"]) == 1 and counts(job, "hooked") == [1]
    job.run("docs", "generate", "--static", "--target-path", str(job.folder / "out")).expect("succeeded", 0)
    compiled = json.loads((job.folder / "out/manifest.json").read_text())["nodes"]["model.tiny.total"]
    assert '"main"."feed"' in compiled["compiled_code"] and (job.folder / "out/static_index.html").exists()
