"""The image, built by buildah and run by podman as Cloud Run would run it."""

import json
import shutil
import subprocess
import sys

import pytest

from runner.reporting.pull_request_summary import MARKER
from tests.example.test_example import EVERYTHING, EXAMPLE, FIRST_BUILD, contents
from tests.rig.bigquery import write_key_file
from tests.rig.processes import ROOT, clean_environment, wait_for
from tests.rig.repository import snapshot
from tests.rig.storage import BUCKET
from tests.slow import images
from tests.slow.images import Container
from tests.slow.tools import tool

PYTHON_MODELS_ONLY = {"google-cloud-aiplatform", "nbformat", "numpy", "pandas", "pyarrow"}
# For a dbt project at the root of a repository, with the runner's source vendored.
OWN_REPOSITORY = {"PROJECT_DIR": ".", "PROFILES_DIR": ".", "RUNNER_SOURCE": "cloudrun/runner"}


@pytest.fixture(scope="module")
def example():
    return images.build(ROOT, "example")


@pytest.fixture
def triggered(job, gcs):
    job.env["DBT_RUNNER_TRIGGER"] = f"gs://{BUCKET}/inbox/ready"
    gcs.put("inbox/ready")


def own_repository(job, files):
    return images.add_image_files(job.new_project(files).project, "cloudrun/runner")


@pytest.fixture(scope="module")
def from_init(tmp_path_factory):
    """The example in a repository of its own, with only what init writes."""
    repository = tmp_path_factory.mktemp("init") / "shop"
    shutil.copytree(EXAMPLE, repository, ignore=shutil.ignore_patterns("profiles.yml", "target", "logs"))
    before = snapshot(repository)
    subprocess.run([sys.executable, "-m", "runner", "init"], cwd=repository, env=clean_environment(), check=True)
    assert len(snapshot(repository)) - len(before) <= 60
    return images.build(repository, "from-init")


@pytest.mark.parametrize("source", ["example", "from_init"])
def test_the_main_job_on_bigquery(source, request, job, gcs, bigquery, triggered):
    image = request.getfixturevalue(source)
    with Container(job, image) as run:
        assert run.expect("succeeded", 0).statuses == EVERYTHING

    assert contents(bigquery.rows, bigquery.dataset) == FIRST_BUILD
    assert gcs.names("inbox/") == []
    assert run.stderr == ""
    with Container(job, image) as run:
        run.expect("idle", 0)


def test_sigterm_to_pid_1_cancels_the_query_and_leaves_the_trigger(example, job, gcs, bigquery, triggered):
    bigquery.hold = r"create or replace \w+ \S*stg_imported_vehicles"

    with Container(job, example, "build", "--select", "stg_imported_vehicles") as run:
        wait_for(lambda: bigquery.running or run.process.poll() is not None)
        first = tool(*images.PODMAN, "top", run.name, "pid,args").splitlines()[1].split()
        run.signal("TERM")
        # Cloud Run kills the container after 10 seconds.
        run.wait(10).expect("stopped", 143)

    assert (first[0], first[2]) == ("1", "/opt/venv/bin/dbt-runner")
    assert (len(bigquery.cancelled), bigquery.running) == (1, set())
    assert gcs.names("inbox/") == ["inbox/ready"]


def test_the_default_image_has_only_what_sql_models_need(example):
    packages = images.packages(example)

    assert packages["dbt-core"].startswith("1.12.")
    assert {"dbt-bigquery", "google-cloud-dataproc", "google-cloud-logging"} <= set(packages)
    assert not set(packages) & {*PYTHON_MODELS_ONLY, "duckdb", "pip"}
    assert images.inspect(example)["Size"] - images.inspect(images.base_image())["Size"] < 240e6


def test_the_job_is_not_root_and_all_its_imports_have_bytecode(example):
    code = """
import json, os, shutil, sys
import dbt.adapters.bigquery, dbt.cli.main, google.cloud.logging, runner.cli.main
cached = [getattr(module, "__cached__", None) for module in list(sys.modules.values())]
missing = [path for path in cached if path and not os.path.exists(path)]
print(json.dumps([os.getuid(), missing, shutil.which("git"), os.environ["DO_NOT_TRACK"]]))
"""
    assert json.loads(images.python(example, code)) == [10001, [], None, "1"]


def failed_build(repository, **arguments):
    done = images.try_build(repository, "localhost/dbt-runner-test:failed", **arguments)
    assert done.returncode != 0, done.stdout
    assert "Traceback" not in done.stdout
    return done.stdout


def test_a_project_that_does_not_parse_fails_the_build(job):
    repository = own_repository(job, {"models/broken.sql": "select * from {{ ref('nowhere') }}"})

    output = failed_build(repository, **OWN_REPOSITORY, DBT_TARGET="cloud")

    assert "models/broken.sql" in output and "nowhere" in output


def test_a_key_under_a_name_that_is_not_ignored_fails_the_build(job):
    repository = own_repository(job, {})
    write_key_file(repository / "notes.txt", "http://127.0.0.1:9")

    assert "notes.txt holds a private key" in failed_build(repository, **OWN_REPOSITORY)


def test_a_store_and_a_summary_with_names_of_their_own_stay_out(job):
    repository = own_repository(job, {"models/a.sql": "select 1 as id", "out/check.md": f"{MARKER}\n"})
    for store in ("state", ".dbt-runner"):
        job.run(DBT_RUNNER_STORE=repository / store).expect("succeeded", 0)

    image = images.build(repository, "own-store", **OWN_REPOSITORY, DBT_TARGET="cloud")

    found = images.python(image, "import os; print(*os.listdir('/app'))").split()
    assert "models" in found and {"state", ".dbt-runner", "out"}.isdisjoint(found)


def test_a_wrong_build_argument_is_named_with_its_choices(job):
    repository = own_repository(job, {})

    assert "DBT_VERSION is '1.9'. Set it to one of: 1.10, 1.11, 1.12." in failed_build(repository, DBT_VERSION="1.9")
    assert "PROJECT_DIR is 'dbt_project', which has no dbt_project.yml" in failed_build(
        repository, RUNNER_SOURCE="cloudrun/runner"
    )


def test_a_python_model_on_bigquery_gets_all_that_the_adapter_declares(job):
    model = "def model(dbt, session):\n    return session.range(1)\n"
    repository = own_repository(job, {"models/scores.py": model})

    image = images.build(repository, "bigquery-python", **OWN_REPOSITORY, DBT_TARGET="cloud")

    assert set(images.packages(image)) >= PYTHON_MODELS_ONLY
    images.python(image, "import nbformat; from google.cloud.aiplatform_v1 import NotebookServiceClient")


def test_dbt_1_11_on_duckdb_runs_a_python_model(job):
    model = "def model(dbt, session):\n    return dbt.ref('one').df() * 2\n"
    repository = own_repository(job, {"models/one.sql": "select 21 as n", "models/doubled.py": model})
    image = images.build(repository, "duckdb", **OWN_REPOSITORY, DBT_VERSION="1.11", DBT_ADAPTER="duckdb")
    data = job.trigger.parent
    job.drop_trigger()
    job.database = data / "warehouse.duckdb"
    env = {
        "DBT_DUCKDB_PATH": "/data/warehouse.duckdb",
        "DBT_RUNNER_TRIGGER": f"/data/{job.trigger.name}",
        "DBT_RUNNER_STORE": "/data/store",
    }

    with Container(job, image, mount=data, **env) as run:
        run.expect("succeeded", 0)

    assert job.rows("select n from doubled") == [(42,)]
    assert not job.trigger.exists()
    packages = images.packages(image)
    assert packages["dbt-core"].startswith("1.11.") and "dbt-bigquery" not in packages
