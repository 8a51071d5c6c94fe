import asyncio
import json
import os
import signal
from dataclasses import asdict

import pytest

from tests.rig.processes import wait_for
from tests.rig.server import Reply, error


def keys(site):
    return [execution.env["DBT_RUNNER_RUN_KEY"] for execution in site.executions]


def said(capfd, caplog):
    return "".join(capfd.readouterr()) + caplog.text


def test_a_retry_resumes_and_a_clear_builds_again(gated, installed, capfd, caplog):
    gated.faults.write_text("the feed is broken")
    run = gated.test('dbt(task_id="build", retries=1, deferrable=True) >> clear("clear", "build")')

    assert run.states == {"build": "success", "clear": "success"}
    failed, resumed, cleared = gated.executions
    assert failed.run.statuses == {"early": "success", "gate": "error", "late": "skipped"}
    assert resumed.run.statuses == {"gate": "success", "late": "success"}
    assert cleared.run.statuses == {"early": "success", "gate": "success", "late": "success"}
    assert keys(gated)[0] == keys(gated)[1] != keys(gated)[2]
    assert gated.rows("select count(*) from late") == [[2]]
    assert run.xcom("build")["execution"] == cleared.name
    log = said(capfd, caplog)
    assert all(part in log for part in ("model.tiny.gate", "the feed is broken", f"https://logs.test/{failed.name}"))


def test_a_retry_reattaches(gated):
    def lose_the_first_try(request, answer):
        if request.path.endswith("/executions"):
            gated.cloud.fault, listing = None, answer()
            gated.hold.unlink()
            return listing
        return error(403) if "/executions/" in request.path else answer()

    gated.hold.touch()
    gated.cloud.fault = lose_the_first_try
    run = gated.test('dbt(task_id="build", retries=1)')

    assert (run.states, run.tasks["build"].try_number) == ({"build": "success"}, 2)
    assert len(gated.executions) == 1
    assert gated.rows("select count(*) from late") == [[1]]


def test_polling_outlasts_gateway_errors_and_a_lost_reply(gated, monkeypatch):
    from dbt_runner_airflow import cloud_run

    page = Reply(504, b"<html>Gateway Timeout</html>", {"Content-Type": "text/html"})
    faults = [lambda: error(502), lambda: page, gated.cloud.closed.wait]
    gated.cloud.fault = lambda request, answer: (
        faults.pop() if faults and "/executions/" in request.path else answer
    )()
    monkeypatch.setitem(cloud_run._PATIENT, "timeout", 1)
    run = gated.test('dbt(task_id="build")')

    assert (run.states, faults, len(gated.executions)) == ({"build": "success"}, [], 1)


def test_a_clear_cancels_what_an_earlier_round_left_running(gated):
    def lose_the_first_try(request, answer):
        if request.path.endswith(":cancel"):
            gated.cloud.fault = None
        return error(403) if gated.cloud.fault and "/executions/" in request.path else answer()

    gated.cloud.env["DBT_RUNNER_TRIGGER"] = "gs://landing/ready"
    gated.cloud.fault = lose_the_first_try
    wait = "{{ '1h' if ti.try_number == 1 else 0 }}"
    run = gated.test(f'dbt(task_id="build", wait="{wait}") >> clear("clear", "build")')

    assert run.states["build"] == "skipped"
    assert [execution.cancelled for execution in gated.executions] == [True, False]


@pytest.mark.parametrize("how", ["kill the task", "cancel the execution"])
def test_a_stopped_build_fails(gated, how):
    gated.hold.touch()
    if how == "kill the task":
        gated.once(gated.reached.exists, lambda: os.kill(os.getpid(), signal.SIGTERM))
    else:
        gated.once(gated.reached.exists, lambda: gated.executions[0].cancel())
    run = gated.test('dbt(task_id="build")')
    gated.settle()

    assert run.states == {"build": "failed"}
    assert [(each.cancelled, each.run.wait().outcome) for each in gated.executions] == [(True, "stopped")]
    assert gated.tables == {"early"}


@pytest.mark.parametrize("mode", ["worker", "own trigger", "timer"])
def test_a_timeout_cancels(gated, mode, request):
    if mode == "own trigger":
        request.getfixturevalue("installed")
    options = f"deferrable={mode != 'worker'}, execution_timeout=timedelta(seconds=3)"
    run = gated.test(f'dbt(task_id="build", trigger="gs://landing/never", wait="1h", {options})')

    assert run.states == {"build": "failed"}
    assert [execution.cancelled for execution in gated.executions] == [True]


def test_a_trigger_cancels_for_a_kill_and_not_for_a_restart(gated):
    from dbt_runner_airflow.watch import Watch, WatchTrigger

    from tests.slow.airflow.cloud_run import JOB

    ti = gated.test('PythonOperator(task_id="any", python_callable=list)').tasks["any"]
    execution = gated.cloud.execute({"DBT_RUNNER_TRIGGER": "gs://landing/never", "DBT_RUNNER_WAIT": "1h"})
    job = {"project_id": "my-project", "region": "europe-west1", "job_name": "dbt-runner"}
    watch = asdict(Watch(job, f"{JOB}/executions/{execution.name}", "gs://landing/store/", 3600))
    is_airflow_2 = hasattr(ti, "current_state")

    async def interrupt(state):
        """As the triggerer does, to twenty triggers."""
        triggers = [WatchTrigger(**WatchTrigger(watch).serialize()[1]) for _ in range(20)]
        ti.set_state(state)
        for trigger in triggers:
            trigger.task_instance = ti if is_airflow_2 else None
        tasks = [asyncio.ensure_future(anext(trigger.run())) for trigger in triggers]
        await asyncio.to_thread(wait_for, looks)
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)

        if state != "deferred" and not is_airflow_2:
            await triggers[0].on_kill()

    def looks():
        return [request for request in gated.cloud.requests if request.path.endswith(execution.name)]

    asyncio.run(interrupt("deferred"))
    assert not execution.cancelled
    # Two if the period turned over meanwhile.
    assert len(looks()) <= 2
    asyncio.run(interrupt("failed"))
    assert execution.cancelled


def test_idle_skips(gated):
    gated.cloud.env["DBT_RUNNER_TRIGGER"] = "gs://landing/ready"
    gated.cloud.env["DBT_RUNNER_DEPLOYED"] = '{"trigger": "gs://landing/ready"}'
    run = gated.test(
        """
        dbt(task_id="own") >> PythonOperator(task_id="next", python_callable=list)
        dbt(task_id="asked", select="late", trigger=True, deferrable=True)
        """
    )
    assert run.states == {"own": "skipped", "next": "skipped", "asked": "skipped"}
    assert not gated.job.database.exists()


@pytest.mark.parametrize(
    ("arguments", "has_trigger"),
    [("", True), (', select="+mart", target="local", trigger=True', True), (', select="mart"', False)],
)
def test_a_tasks_templated_vars_are_the_jobs_own(site, arguments, has_trigger):
    models = {"stage": "select {{ var('day', 0) }} as day", "mart": "select * from {{ ref('stage') }}"}
    site.job.new_project({f"models/{name}.sql": sql for name, sql in models.items()}, "models: {+materialized: table}")
    site.rows("create table stage as select 1 as day; select 1")
    record = {"trigger": "gs://landing/execute.txt", "select": "mart", "target": "", "vars": {"day": 1}}
    site.cloud.env |= {
        "DBT_RUNNER_TRIGGER": record["trigger"],
        "DBT_RUNNER_NEXT_TRIGGER": "gs://landing/next.done",
        "DBT_SELECT": "mart",
        "DBT_VARS": '{"day": 1}',
        "DBT_RUNNER_DEPLOYED": json.dumps(record),
    }
    site.storage.put("execute.txt", b"go")
    run = site.test('dbt(task_id="build", vars={"day": "{{ 1 + 1 }}"}' + arguments + ")")

    assert run.states == {"build": "success"}
    assert site.rows("select stage.day, mart.day from stage, mart") == [[2, 2]]
    left = site.storage.names("execute.txt") + site.storage.names("next.done")
    assert left == ["next.done" if has_trigger else "execute.txt"]


def test_a_task_sets_or_lifts_the_stop(gated):
    gated.job.write({"models/early.sql": "select 1 as id"})
    gated.cloud.env |= {"DBT_SELECT": "late", "DBT_RUNNER_DEPLOYED": '{"select": "late", "target": "", "vars": {}}'}
    gated.rows("create table gate as select 7 as id; select 1")
    gated.storage.put("ready")
    run = gated.test("""dbt(task_id="build", upstream_stop="{{ 'gate' }}", trigger="gs://landing/ready")""")
    assert (run.states, gated.tables, gated.storage.names("ready")) == ({"build": "success"}, {"gate", "late"}, [])

    gated.cloud.env["DBT_RUNNER_UPSTREAM_STOP"] = "gate"
    gated.test('dbt(task_id="build", upstream_stop=False)')
    assert gated.rows("select id from late") == [[1]]


def test_busy_fails(gated):
    gated.cloud.env |= {"DBT_RUNNER_TRIGGER": "gs://landing/ready", "DBT_RUNNER_LOCK_TTL": "15s"}
    gated.storage.put("ready")
    gated.hold.touch()
    gated.cloud.execute({})
    wait_for(gated.reached.exists)
    run = gated.test('dbt(task_id="build")')

    assert (gated.executions[1].run.wait().outcome, gated.executions[1].run.code) == ("busy", 0)
    assert run.states == {"build": "failed"}
    assert run.xcom("build", "summary")["outcome"] == "busy"


def test_an_empty_template_starts_nothing(gated):
    dag = gated.define(
        """
        dbt(task_id="select", select="{{ '' }}")
        dbt(task_id="native", select="{{ None }}")
        dbt(task_id="trigger", trigger="{{ '' }}")
        """
    )
    dag.render_template_as_native_obj = True
    assert gated.test(dag).states == dict.fromkeys(["select", "native", "trigger"], "failed")
    assert gated.executions == []
