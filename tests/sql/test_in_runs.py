"""What the reader finds decides what a whole run does."""

from tests.worker.tables import APPEND, TABLES, models, ref, source, sources, values


def test_a_retry_builds_again_what_reads_a_table_that_a_step_copies_into(job):
    feed = job.folder / "feed.csv"
    stage = f"""{{% macro stage() %}}{{% do run_query("copy feed from '{feed}' (header false)") %}}{{% endmacro %}}"""
    files = models(total=f"select max(v) as v from {source('feed')}", other="select * from gate")
    job.new_project({**files, **sources("feed"), "macros/stage.sql": stage}, TABLES).drop_trigger()
    job.env |= {"DBT_RUNNER_BEFORE": "run-operation stage", "DBT_SELECT": "total other"}
    job.rows("create table feed (v int)")
    feed.write_text("1\n")
    job.run().expect("failed", 1)

    job.rows("create table gate as select 1 as g")
    feed.write_text("5\n")
    job.run().expect("succeeded", 0)
    assert values(job, "total") == [5]


def test_an_append_that_reads_its_namesake_in_another_database_is_blind(job):
    landing = job.folder / "landing.duckdb"
    output = f"{{type: duckdb, path: '{job.database}', attach: [{{path: '{landing}'}}]}}"
    files = {
        "profiles.yml": f"tiny: {{target: local, outputs: {{local: {output}}}}}",
        "models/sources.yml": "sources: [{name: raw, database: landing, schema: main, tables: [{name: events}]}]",
    }
    job.new_project(files | models(events=f"{APPEND} from {source('events')}", report=f"from {ref('events')}"))
    job.rows(f"attach '{landing}'; create table landing.events as select 1 as id")
    job.run(DBT_SELECT="events").expect("succeeded", 0)
    assert "events" in job.run(DBT_SELECT="report").expect("refused", 2).finished["message"]
    assert values(job, "events") == [1]
