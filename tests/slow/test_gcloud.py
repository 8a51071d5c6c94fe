"""docs/gcloud.md, job.yaml and cloudbuild.yaml, with the real gcloud against a recorder."""

import io
import re
import shutil
import subprocess
import tarfile
import tomllib
from pathlib import Path

import pytest
import yaml

from tests.rig.processes import ROOT
from tests.rig.server import error
from tests.slow.cloud_build import CloudBuild
from tests.slow.docker import DIGEST, values
from tests.slow.google_cloud import GoogleCloud, container_of, labelled_job
from tests.slow.tools import settings_of

IMAGE = "us-central1-docker.pkg.dev/demo-project/dbt-runner/dbt"


def blocks(language):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / "docs/gcloud.md").read_text(), re.MULTILINE | re.DOTALL)


@pytest.fixture(scope="module")
def deployed(tmp_path_factory):
    """What arrived from the page's commands, run in order, with every option of job.yaml switched on."""
    folder = tmp_path_factory.mktemp("deploy")
    repository = folder / "repository"
    (repository / "cloudrun").mkdir(parents=True)
    for name in ("cloudbuild.yaml", ".gcloudignore"):
        shutil.copy(ROOT / name, repository)
    job = re.sub(r'# (?=- name|  )|"target".*\n +# With all.*\n +# +', "", (ROOT / "cloudrun/job.yaml").read_text())
    for name, text in {"cloudrun/job.yaml": job, "once.yaml": blocks("yaml")[0], ".env": "secret"}.items():
        (repository / name).write_text(text)
    with GoogleCloud(folder) as google:
        command = ["bash", "-euxo", "pipefail", "-c", "".join(blocks("sh"))]
        done = subprocess.run(command, cwd=repository, env=google.env, capture_output=True, text=True, timeout=240)
    assert done.returncode == 0, done.stderr
    return google


def settings_from(entries):
    return settings_of({entry["name"]: entry.get("value", "") for entry in entries})


def test_each_account_gets_only_its_roles(deployed):
    created = {request.json()["accountId"] for request in deployed.received("POST", "/serviceAccounts$")}
    assert created == {account for _, _, account in deployed.grants}
    assert deployed.grants == {
        ("projects/my-project", "bigquery.jobUser", "dbt-runner-run"),
        ("b/my-project-dbt-runner-store", "storage.objectUser", "dbt-runner-run"),
        ("projects/my-project", "run.viewer", "dbt-runner-build"),
        ("b/my-project-dbt-runner-builds", "storage.admin", "dbt-runner-build"),
        ("repositories/dbt-runner", "artifactregistry.writer", "dbt-runner-build"),
        ("serviceAccounts/dbt-runner-run", "iam.serviceAccountUser", "dbt-runner-build"),
        ("jobs/dbt-runner", "run.developer", "dbt-runner-build"),
        ("jobs/dbt-runner", "run.invoker", "dbt-runner-invoke"),
    }


def test_the_build_arrives_whole_and_without_secrets(deployed):
    (build,) = (request.json() for request in deployed.received("POST", "/locations/global/builds$"))
    config = yaml.safe_load((ROOT / "cloudbuild.yaml").read_bytes())

    assert build.pop("source")["storageSource"]["bucket"] == "my-project-dbt-runner-builds"
    assert build == config | {"substitutions": config["substitutions"] | {"_DEPLOY": "false"}}
    # Cloud Build rejects a substitution that no step uses.
    used = re.findall(r"\$\{(_\w+)\}", str([step["env"] for step in build["steps"]]))
    assert set(used) == set(build["substitutions"])
    with tarfile.open(fileobj=io.BytesIO(deployed.source)) as source:
        names = source.getnames()
    assert "cloudrun/job.yaml" in names and ".env" not in names


def test_the_job_arrives_with_settings_that_the_runner_accepts(deployed):
    job = deployed.jobs["dbt-runner"]
    task = job["spec"]["template"]["spec"]["template"]["spec"]

    assert job["metadata"]["labels"]["dbt-runner"] == "dbt-runner"
    assert task["serviceAccountName"] == "dbt-runner-run@my-project.iam.gserviceaccount.com"
    assert task["maxRetries"] == 1
    assert container_of(job)["image"] == "us-central1-docker.pkg.dev/my-project/dbt-runner/dbt:latest"
    checked = settings_from(container_of(job)["env"])
    assert int(task["timeoutSeconds"]) >= 2 * checked.lock_wait
    assert str(checked.store) == "gs://my-project-dbt-runner-store/"
    assert str(checked.trigger) == "gs://my-project-dbt-runner-triggers/ready"
    assert (checked.target, checked.vars, checked.selection.upstream_stop) == ("cloudrun", {"days": 3}, ("tag:daily",))


@pytest.mark.parametrize(
    "once",
    [{"DBT_VARS": "days: 1"}, {"DBT_TARGET": "dev"}, {"DBT_RUNNER_UPSTREAM_STOP": "a"}, {"DBT_BIGQUERY_DATASET": "a"}],
)
def test_the_job_tells_a_one_off_run_as_it_comes_and_with_every_option(deployed, once):
    plain = yaml.safe_load((ROOT / "cloudrun/job.yaml").read_text().replace("PROJECT_ID", "my-project"))
    for job in (plain, deployed.jobs["dbt-runner"]):
        own = {entry["name"]: entry.get("value", "") for entry in container_of(job)["env"]}
        own["DBT_RUNNER_NEXT_TRIGGER"] = "gs://landing/next.done"
        assert settings_of(own).next_triggers
        assert not settings_of(own | once).next_triggers


def test_the_schedule_starts_the_job(deployed):
    (schedule,) = (request.json() for request in deployed.received("POST", "/locations/us-central1/jobs$"))
    target = schedule["httpTarget"]

    assert (schedule["schedule"], schedule["timeZone"], target["httpMethod"]) == ("0 6 * * *", "Etc/UTC", "POST")
    assert (
        target["uri"] == "https://run.googleapis.com/v2/projects/my-project/locations/us-central1/jobs/dbt-runner:run"
    )
    assert target["oauthToken"]["serviceAccountEmail"] == "dbt-runner-invoke@my-project.iam.gserviceaccount.com"


def test_a_one_off_run_keeps_its_commas_and_the_store_and_has_no_trigger(deployed):
    doctor, quoted, from_file = (
        request.json()["overrides"]["containerOverrides"][0] for request in deployed.received("POST", ":run$")
    )
    own = container_of(deployed.jobs["dbt-runner"])["env"]
    narrowed = [{"name": "DBT_SELECTOR", "value": "hourly"}, {"name": "DBT_EXCLUDE", "value": "tag:daily"}]

    assert doctor["args"] == ["doctor"]
    for override in (quoted, from_file):
        once = settings_from(own + narrowed + override["env"])
        assert once.selection.select == ("tag:daily,config.materialized:table",)
        assert (once.selection.selector, once.selection.exclude, once.vars) == (None, (), {"a": 1, "b": 2})
        assert (once.trigger, once.store) == (None, settings_from(own).store)


@pytest.fixture
def google(tmp_path):
    labels = {"daily": "dbt-runner", "hourly": "dbt-runner", "staging": "dbt-runner-staging", "other": None}
    with GoogleCloud(tmp_path) as google:
        google.jobs = {name: labelled_job(name, label) for name, label in labels.items()}
        yield google


def moved(google):
    return {name for name, job in google.jobs.items() if container_of(job)["image"] == f"{IMAGE}@{DIGEST}"}


def pushed_tags(build):
    return [call[1].removeprefix(f"{IMAGE}:") for call in build.docker_calls if call[0] == "push"]


def test_a_failed_build_shows_dbts_error_in_the_terminal(google, tmp_path):
    google.build_status, google.build_log = "FAILURE", "Compilation Error in model orders"
    command = ["gcloud", "builds", "submit", "--project=my-project", "--no-source", f"--config={ROOT}/cloudbuild.yaml"]

    done = subprocess.run(command, env=google.env, capture_output=True, text=True)

    assert done.returncode == 1 and "Compilation Error in model orders" in done.stdout
    assert google.received("GET", "^/my-project-dbt-runner-builds/logs/")


def test_an_unedited_build_checks_pushes_and_moves_only_its_own_jobs(google, tmp_path):
    build = CloudBuild(ROOT, google, tmp_path)

    assert build.run(), build.log

    builder, built, checked, *_ = build.docker_calls
    (config,) = values(builder, "--config")
    assert tomllib.loads(Path(config).read_text())["registry"]["docker.io"] == {"mirrors": ["mirror.gcr.io"]}
    assert values(built, "--secret") == google.received("GET", "/secrets/") == []
    assert values(built, "--cache-to")[0].startswith(values(built, "--cache-from")[0] + ",mode=max")
    assert values(built, "--build-arg") == values(checked, "--env")
    assert (checked[0], checked[-1]) == ("run", "plan")
    assert pushed_tags(build) == ["build-1", "latest", "deployed-daily", "deployed-hourly"]
    assert moved(google) == {"daily", "hourly"}
    assert container_of(google.jobs["daily"])["env"] == [{"name": "DBT_SELECT", "value": "daily"}]


def test_a_build_that_finds_no_job_fails(google, tmp_path):
    build = CloudBuild(ROOT, google, tmp_path)

    assert not build.run(_NAME="dbt")

    assert "No job in demo-project, us-central1 has the label dbt-runner=dbt," in build.log
    assert google.received("PUT", "") == []


def test_a_job_that_cannot_be_moved_fails_the_build_after_the_others(google, tmp_path):
    google.fault = lambda request, answer: error(403) if request.path.endswith("/daily") else answer()
    build = CloudBuild(ROOT, google, tmp_path)

    assert not build.run()

    assert "Could not move these jobs to the new image: daily\n" in build.log
    assert moved(google) == {"hourly"}
    # The job that stayed keeps the tag that protects its old image.
    assert pushed_tags(build)[2:] == ["deployed-hourly"]


def test_an_image_that_fails_its_check_is_not_pushed(google, tmp_path):
    build = CloudBuild(ROOT, google, tmp_path, failing="run")

    assert not build.run()

    assert (build.docker_calls[-1][0], google.requests) == ("run", [])


def test_a_secret_that_cannot_be_read_stops_the_build(google, tmp_path):
    build = CloudBuild(ROOT, google, tmp_path)

    assert not build.run(_GIT_TOKEN_SECRET="missing")

    assert "Secret missing not found" in build.log and build.docker_calls == []


@pytest.mark.parametrize(("deploy", "passes"), [("False", True), ("flase", False)])
def test_a_build_can_stop_after_the_push(google, tmp_path, deploy, passes):
    build = CloudBuild(ROOT, google, tmp_path)

    assert build.run(_DEPLOY=deploy) == passes

    assert f"Pushed {IMAGE}@{DIGEST}" in build.log and google.requests == []
