"""A backlog is served whole, though no process could be started with its list in a variable."""

import pytest

from tests.worker.tables import APPEND, FILES, TABLES, counts, models, pending, ref, source, sources, upload

COUNT = 700
LIST = "env_var('DBT_RUN_TRIGGERS', '[]')"
PYTHON = """
import json, os, subprocess
def model(dbt, session):
    subprocess.run(["true"], check=True)
    return session.sql(f"from range({len(json.loads(os.environ['DBT_RUN_TRIGGERS']))})")
"""


def test_every_way_to_read_the_list_sees_all_of_it_in_one_build(job):
    upload(job, *(f"{number:0200}" for number in range(COUNT)))
    bodies = models(
        files=FILES,
        newer="{{ config(materialized='incremental', unique_key='file') }} from " + ref("files"),
        computed=APPEND + "select unnest({{ fromjson(env_var('DBT_RUN_' ~ 'TRIGGERS')) }}::text[]) as file",
        by_var=APPEND + "select unnest({{ fromjson(render(var('files')) or '[]') }}::text[]) as file",
        landed="from " + source("landing"),
        unrelated=APPEND + "select 1 as id",
    )
    settings = f'vars: {{files: "{{{{ {LIST} }}}}"}}\non-run-start: "create or replace table landing as {FILES}"\n'
    job.new_project(sources("landing") | bodies | {"models/python.py": PYTHON}, TABLES + settings)
    assert len(job.run().expect("succeeded", 0).events("plan")) == 1
    assert counts(job, "files", "newer", "computed", "by_var", "landed", "python") == [COUNT] * 6
    assert (counts(job, "unrelated"), pending(job)) == ([1], [])


@pytest.mark.thorough
def test_triggers_that_are_set_aside_for_an_append_are_served_with_no_second_full_refresh(job):
    bodies = models(
        files=FILES,
        log="{{ config(materialized='incremental', full_refresh=false) }} from " + ref("files"),
        keyed="{{ config(materialized='incremental', unique_key='file') }} from " + ref("files"),
        last=f"select * from {ref('log')}, {ref('keyed')} k(other)",
    )
    bodies["tests/shut.sql"] = f"select * from {ref('last')}, shut where file like name"
    job.rows("create table shut as select '%a.done' as name")
    job.new_project(bodies, TABLES).env["DBT_FULL_REFRESH"] = "true"
    upload(job, "a")
    job.run().expect("failed", 1)
    upload(job, "b")
    job.rows("update shut set name = '%b.done'")
    job.run().expect("failed", 1)
    assert pending(job) == ["b"]
    job.rows("delete from shut")
    job.run().expect("succeeded", 0)
    assert (counts(job, "log", "keyed"), pending(job)) == ([2, 2], [])


def test_a_secret_in_a_triggers_name_is_not_stored_and_comes_back_for_a_completed_run_key(job):
    job.new_project(models(files="select md5(file) from (" + FILES + ")"), TABLES)
    job.write({".env": "export DBT_ENV_SECRET_OTHER = 'zqtenant55b' # A note.\n"})
    job.env |= {"DBT_ENV_SECRET_TENANT": "Tenant55zq", "DBT_RUNNER_RUN_KEY": "k"}
    upload(job, "Tenant55zq", "tenant55zq_2", "zqtenant55b")
    job.run().expect("succeeded", 0)
    first = job.rows("from files")
    job.rows("drop table files")
    job.run().expect("succeeded", 0)
    assert (job.rows("from files"), [text for text in job.stored_texts() if "tenant55" in text.lower()]) == (first, [])


@pytest.mark.thorough
@pytest.mark.parametrize("way", ["config", "source"])
def test_an_append_that_gets_the_list_when_it_is_parsed_adds_each_trigger_once(job, way):
    files = f"fromjson({LIST}) | map('replace', '.done', '.csv') | list"
    bodies = {
        "config": models(
            log=f"{{% set files = {files} %}}{{{{ config(materialized='incremental', "
            "pre_hook='create or replace table stage as select unnest(' ~ files ~ ') as f') }} from stage"
        ),
        "source": models(log=APPEND + "from " + source("files"))
        | {
            "models/s.yml": "sources: [{name: raw, tables: [{name: files, meta: {external_location: "
            f'"(select unnest({{{{ {files} }}}}) as f)"}}}}]}}]'
        },
    }
    job.new_project(bodies[way] | models(last=f"from {ref('log')}, gate"), TABLES)
    upload(job, "a")
    job.run().expect("failed", 1)
    job.rows("create table gate as select 1")
    upload(job, "b")
    job.run().expect("succeeded", 0)
    assert counts(job, "log") == [2]


@pytest.mark.thorough
def test_a_trigger_that_is_set_aside_waits_for_the_other_feed(job):
    folder = job.trigger.parent
    bodies = models(files=FILES, log=APPEND + "from " + ref("files"), last=f"from {ref('log')}, gate")
    job.new_project(bodies, TABLES).env["DBT_RUNNER_TRIGGER"] = f'["{folder}/o*.done", "{folder}/s*.done"]'
    for name in ("o1", "s1"):
        (folder / f"{name}.done").touch()
    job.run().expect("failed", 1)
    job.rows("create table gate as select 1")
    (folder / "o2.done").touch()
    job.run().expect("succeeded", 0)
    assert (counts(job, "log"), pending(job)) == ([2], ["o2"])
    (folder / "s2.done").touch()
    job.run().expect("succeeded", 0)
    assert (counts(job, "log"), pending(job)) == ([4], [])
