"""`before`, `after`, several triggers and the next job's marker."""

import json

import pytest

pytestmark = pytest.mark.usefixtures("home")
BEFORE, AFTER, NEXT = "DBT_RUNNER_BEFORE", "DBT_RUNNER_AFTER", "DBT_RUNNER_NEXT_TRIGGER"
JOB = {"DBT_RUNNER_STORE": "gs://b/s", BEFORE: "source freshness", AFTER: "docs generate", NEXT: "gs://b/next"}


def overrides(arguments, job=JOB, overridden=()):
    from dbt_runner_airflow.settings import as_texts, variables

    return variables(as_texts(arguments), job, [], overridden)


@pytest.mark.parametrize(
    ("arguments", "changed"),
    [
        ({}, {}),
        ({"vars": {"a": 1}}, {}),
        ({"select": "a"}, {BEFORE: "", AFTER: "", NEXT: ""}),
        ({"exclude": "a"}, {BEFORE: "", AFTER: "", NEXT: ""}),
        ({"upstream_stop": "a"}, {BEFORE: "", AFTER: "", NEXT: ""}),
        ({"select": "a", "before": True, "after": "True"}, {NEXT: ""}),
        ({"select": "a", "trigger": True}, {BEFORE: "", AFTER: ""}),
        ({"before": [], "after": False}, {BEFORE: "", AFTER: ""}),
        ({"before": ["run-operation a", "docs generate"]}, {BEFORE: '["run-operation a", "docs generate"]'}),
    ],
)
def test_only_the_jobs_own_selection_inherits_its_steps_and_its_next_job(arguments, changed):
    assert {name: value for name, value in overrides(arguments).items() if name in (BEFORE, AFTER, NEXT)} == changed


def test_a_variable_that_the_task_gives_is_left_alone():
    given = overrides({"select": "a"}, overridden={NEXT})
    assert (NEXT in given, json.loads(given["DBT_RUNNER_DEPLOYED"])) == (False, {"select": "a"})


@pytest.mark.parametrize("arguments", [{"before": " "}, {"after": ["docs generate", ""]}, {"trigger": []}])
def test_an_entry_that_rendered_empty_is_refused(arguments):
    from dbt_runner_airflow.settings import AirflowFailException

    with pytest.raises(AirflowFailException, match="is empty"):
        overrides(arguments)


def test_several_triggers_name_the_store_only_if_they_share_a_bucket():
    from dbt_runner_airflow.settings import AirflowFailException

    env = overrides({"trigger": ["gs://own/a b", "gs://own/c"]}, {})
    assert json.loads(env["DBT_RUNNER_TRIGGER"]) == ["gs://own/a b", "gs://own/c"]
    assert env["DBT_RUNNER_STORE"] == "gs://own/_dbt_runner/"
    with pytest.raises(AirflowFailException, match="DBT_RUNNER_STORE is not set"):
        overrides({"trigger": ["gs://own/a", "gs://other/c"]}, {})


NOTE = """
{% macro note(word) %}
  {% do run_query("create table if not exists notes (word text); insert into notes values ('" ~ word ~ "')") %}
{% endmacro %}
"""
STEPS = """
before=["run-operation note --args '{word: {{ dag.dag_id[:3] }} }'"], after="run-operation note --args '{word: after}'"
""".strip()


def notes(site):
    return [word for [word] in site.rows("select word from notes order by rowid")]


def test_a_task_runs_its_own_steps_and_not_the_jobs(gated):
    gated.job.write({"macros/note.sql": NOTE})
    gated.cloud.env[BEFORE] = "run-operation note --args '{word: job}'"
    run = gated.test(f'dbt(task_id="own", {STEPS}) >> dbt(task_id="other", select="early") >> dbt(task_id="job")')

    assert set(run.states.values()) == {"success"}
    assert notes(gated) == ["dag", "after", "job"]


def test_a_groups_retried_tasks_run_no_steps_and_finish_runs_those_that_are_owed(gated, installed):
    gated.job.write({"macros/note.sql": NOTE})
    gated.plan()
    gated.faults.write_text("once")
    run = gated.test(f'group({STEPS}, default_args={{"retries": 1}})')

    assert set(run.states.values()) == {"success"}
    assert [bool(execution.env.get(BEFORE)) for execution in gated.executions] == [True, False, False, True]
    assert notes(gated) == ["dag", "dag", "after"]
    assert gated.rows("select count(*) from early") == [[1]]


@pytest.mark.parametrize(
    ("trigger", "finish", "steps"),
    [("gs://landing/ready", "success", ["dag", "dag", "after", "dag", "after"]), (False, "failed", ["dag"])],
)
def test_owed_steps_never_make_a_model_append_twice(gated, installed, trigger, finish, steps):
    appends = "{{ config(materialized='incremental') }} select * from {{ ref('gate') }}"
    gated.job.write({"macros/note.sql": NOTE, "models/late.sql": appends})
    gated.plan()
    gated.faults.write_text("once")
    gated.storage.put("ready")
    run = gated.test(f'group({STEPS}, trigger={trigger!r}, default_args={{"retries": 1}})')

    assert (run.states["dbt.late"], run.states["dbt.finish"], notes(gated)) == ("success", finish, steps)
    assert gated.rows("select count(*) from late") == [[1]]
