"""The decisions that need no execution."""

import json
import re
import shutil
import subprocess
import sys
from contextlib import nullcontext
from datetime import UTC, datetime
from types import SimpleNamespace

import pytest

pytestmark = pytest.mark.usefixtures("home")
STORE = {"DBT_RUNNER_STORE": "gs://b/s"}


def sight(status, **changes):
    from dbt_runner_airflow.verdict import Sight

    facts = {"ended": True, "cancelled": False, "exited_well": True, "max_retries": 0, "remarks": "", "log_uri": ""}
    return Sight(status, **facts | changes)


@pytest.mark.parametrize(
    ("env", "args", "complaint"),
    [
        (STORE, ["build", "--select", "other"], "--select would win"),
        (STORE, ["build", "-sother"], "-sother would win"),
        (STORE, ["--selector=other"], "--selector would win"),
        (STORE, ["--store", "gs://other"], "--store would win"),
        ({"DBT_RUNNER_STORE": "none"}, [], "is none"),
        ({}, [], "is not set"),
    ],
)
def test_a_job_that_would_not_obey_is_refused(env, args, complaint):
    from dbt_runner_airflow.settings import AirflowFailException, variables

    with pytest.raises(AirflowFailException, match=complaint):
        variables({"select": "orders"}, env, args)


def test_overrides_beat_dbts_other_spelling_and_keep_the_jobs_store():
    from dbt_runner_airflow.settings import variables

    job = {"DBT_ENGINE_TARGET": "dev", "DBT_RUNNER_TRIGGER": "gs://own/ready"}
    assert variables({"target": "prod", "trigger": "gs://other/go"}, job, ["build", "--threads", "4"]) == {
        "DBT_TARGET": "prod",
        "DBT_ENGINE_TARGET": "",
        "DBT_RUNNER_TRIGGER": "gs://other/go",
        "DBT_RUNNER_DEPLOYED": '{"trigger": "gs://other/go"}',
        "DBT_RUNNER_STORE": "gs://own/_dbt_runner/",
    }


def test_mapped_tasks_and_a_run_made_anew_have_their_own_keys():
    from dbt_runner_airflow.settings import run_key

    def key(map_index, day):
        ti = SimpleNamespace(dag_id="d", run_id="r", task_id="t", map_index=map_index, max_tries=0)
        return run_key({"ti": ti, "dag_run": SimpleNamespace(start_date=datetime(2026, 1, day))})

    assert len({key(0, 1), key(1, 1), key(0, 2)}) == 3


@pytest.mark.parametrize(
    ("status", "changes"),
    [
        ({}, {}),
        ({"outcome": "running"}, {}),
        ({"outcome": "succeeded"}, {"cancelled": True}),
        ({"outcome": "succeeded"}, {"exited_well": False}),
    ],
)
def test_success_needs_both_cloud_run_and_the_runner(status, changes):
    from dbt_runner_airflow.verdict import AirflowException

    with pytest.raises(AirflowException):
        sight(status, **changes).require_success()


def test_a_failure_is_final_only_on_the_last_attempt():
    status = {"task_attempt": 0, "nodes": {"model.p.a": {"status": "error"}}}
    assert sight(status, ended=False, max_retries=0).settles(["model.p.a"])
    assert not sight(status, ended=False, max_retries=1).settles(["model.p.a"])


@pytest.mark.parametrize(
    ("others", "is_current"),
    [
        ({"operation.p.hook": "pending"}, True),
        ({"test.p.t": "pending"}, False),
        ({"model.p.stop": "pending", "model.p.its_parent": "pending"}, True),
    ],
)
def test_other_nodes_put_a_plan_out_of_date_unless_a_stop_needs_them(others, is_current):
    from dbt_runner_airflow.group import AirflowFailException, DbtNode, _Expected

    task = DbtNode(task_id="a")
    task.start_id, task.expected = "start", _Expected("f", frozenset(["model.p.a"]), frozenset(["model.p.stop"]))
    nodes = {node: {"status": status} for node, status in others.items()}
    with nullcontext() if is_current else pytest.raises(AirflowFailException, match="other nodes"):
        task.require_current_plan(sight({"fingerprint": "f", "nodes": nodes | {"model.p.a": {}}}), True)
    with pytest.raises(AirflowFailException, match="other nodes"):
        task.require_current_plan(sight({"fingerprint": "f", "nodes": nodes}), True)


OWN = {"trigger": "gs://b/go", "select": "a", "target": "prod", "vars": "day: 1"}
DEPLOYED = STORE | {"DBT_RUNNER_TRIGGER": "gs://b/go", "DBT_SELECT": "a", "DBT_TARGET": "prod", "DBT_VARS": "day: 1"}


@pytest.mark.parametrize(
    ("texts", "overridden", "record", "sent"),
    [
        ({"reuse": "all"}, {}, OWN, None),
        ({"vars": "day: 2"}, {}, OWN, OWN | {"vars": "day: 2"}),
        ({"target": "dev"}, {}, OWN, OWN | {"target": "dev"}),
        ({"select": "b"}, {}, OWN, OWN | {"select": "b", "trigger": ""}),
        ({"upstream_stop": "c", "trigger": "true"}, {}, OWN, OWN | {"upstream_stop": "c"}),
        ({"upstream_stop": "False", "trigger": "true"}, {}, OWN, OWN),
        ({}, {"DBT_ENGINE_TARGET": "dev", "DBT_VARS": ""}, OWN, OWN | {"target": "dev", "vars": {}}),
        ({}, {"DBT_PROFILE": "b"}, OWN | {"env": {"DBT_PROFILE": ""}}, OWN | {"env": {"DBT_PROFILE": "b"}}),
        ({}, {"DAY": "2"}, OWN | {"variables": {"DAY": "1"}}, OWN | {"variables": {"DAY": None}}),
        ({"full_refresh": "True"}, {}, OWN | {"full_refresh": "false"}, OWN | {"full_refresh": "True"}),
        ({"before": "false"}, {}, OWN | {"before": "source freshness"}, OWN | {"before": ""}),
        # A selection or a deferral in `overrides` has the trigger only if the task asks for it.
        ({}, {"DBT_SELECT": "b", "DBT_DEFER": "true"}, OWN, None),
        ({"trigger": "true"}, {"DBT_SELECT": "b", "DBT_DEFER": "Yes"}, OWN, OWN | {"select": "b", "defer": True}),
        # As 0.2 deployed it, with an image that knows no `vars` key.
        ({"vars": "day: 2"}, {}, {"select": "a"}, {"select": "a"}),
        ({"trigger": "true"}, {"DBT_DEFER": "1"}, {"select": "a"}, {"select": "a", "trigger": "gs://b/go"}),
        ({"vars": "day: 2"}, {}, "", None),
        ({"target": "dev"}, {}, "{target: '', vars: {a: 2026-01-01}}", {"target": "dev", "vars": {"a": "2026-01-01"}}),
        ({"vars": "day: 2"}, {}, "a secret", ""),
    ],
)
def test_the_record_gains_what_the_task_sets_and_keeps_the_rest(texts, overridden, record, sent):
    from dbt_runner_airflow.settings import variables

    job = DEPLOYED | {"DBT_RUNNER_DEPLOYED": record if isinstance(record, str) else json.dumps(record)}
    env = variables(texts, job | overridden, ["dbt-runner", "build"], set(overridden))
    text = env.get("DBT_RUNNER_DEPLOYED")
    assert (text and json.loads(text)) == sent
    assert env.get("DBT_RUNNER_UPSTREAM_STOP") == {"c": "c", "False": ""}.get(texts.get("upstream_stop"))


@pytest.mark.parametrize("args", [["build", "-sb"], ["build", "--resource-type=model"], ["dbt-runner", "run"]])
def test_a_trigger_for_what_the_arguments_build_goes_without_a_record(args):
    from dbt_runner_airflow.settings import variables

    job = DEPLOYED | {"DBT_RUNNER_DEPLOYED": json.dumps(OWN)}
    assert variables({"trigger": "true"}, job, args)["DBT_RUNNER_DEPLOYED"] == ""


def test_an_execution_that_borrows_a_run_key_belongs_to_the_borrower():
    from dbt_runner_airflow.cloud_run import CloudRunJob
    from google.cloud.run_v2 import Execution

    def execution(name, **env):
        container = {"env": [{"name": key, "value": value} for key, value in env.items()]}
        return Execution(name=name, create_time=now, template={"containers": [container]})

    now, job = datetime.now(UTC), CloudRunJob("my-project", "europe-west1", "dbt-runner")
    live = [execution("shared", DBT_RUNNER_RUN_KEY="start.1")]
    live += [execution("alone", DBT_RUNNER_RUN_KEY="start.1", AIRFLOW_OWNER_KEY="orders.1")]
    job._executions = SimpleNamespace(list_executions=lambda **_: live)
    assert [[each.name for each in job.running(key, now)] for key in ("start.2", "orders.2")] == [["shared"], ["alone"]]


def test_a_group_loads_without_googles_clients(home):
    code = "import sys, dbt_runner_airflow; print({'google.cloud.run_v2', 'runner', 'dbt'} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-c", code], cwd=home / "dags", text=True).endswith("set()\n")


def test_a_provider_that_is_too_old_is_refused_at_import(home, tmp_path):
    (tmp_path / "apache_airflow_providers_google-10.2.0.dist-info").mkdir()
    next(tmp_path.iterdir()).joinpath("METADATA").write_text("Name: apache-airflow-providers-google\nVersion: 10.2.0")
    code = f"import sys; sys.path.insert(0, {str(tmp_path)!r}); import dbt_runner_airflow"
    done = subprocess.run([sys.executable, "-c", code], cwd=home / "dags", capture_output=True, text=True)
    assert re.search(r"ImportError: .* needs apache-airflow-providers-google \S+ or later, not 10.2.0", done.stderr)


@pytest.mark.parametrize("syntax", ["regexp", "glob"])
def test_airflow_looks_for_no_dag_in_the_package_and_still_finds_yours(home, tmp_path, syntax):
    from airflow.utils.file import find_path_from_directory

    shutil.copytree(home / "dags" / "dbt_runner_airflow", tmp_path / "dbt_runner_airflow")
    (tmp_path / "team").mkdir()
    (tmp_path / "team" / "mine.py").touch()
    found = find_path_from_directory(tmp_path, ".airflowignore", syntax)
    assert [path for path in found if path.endswith(".py")] == [str(tmp_path / "team" / "mine.py")]


def test_the_regional_endpoint_can_be_chosen():
    from dbt_runner_airflow.cloud_run import CloudRunJob

    job = CloudRunJob("my-project", "europe-west1", "dbt-runner", use_regional_endpoint=True)
    assert job._jobs.transport.host == job._executions.transport.host == "https://europe-west1-run.googleapis.com:443"
