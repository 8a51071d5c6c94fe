"""The package as a user installs it: plain pip, no lock, and nothing of the checkout on the path."""

import io
import json
import shutil
import subprocess
import sys
import tarfile
import uuid
from functools import partial
from pathlib import Path
from urllib.parse import urlencode

import pytest
import yaml

from tests.example.test_example import CLOUDRUN, EVERYTHING, EXAMPLE, FIRST_BUILD, contents
from tests.rig.bigquery import write_key_file
from tests.rig.processes import ROOT, clean_environment
from tests.rig.repository import snapshot, write
from tests.rig.storage import BUCKET
from tests.slow import images
from tests.slow.cloud_build import CloudBuild
from tests.slow.docker import DIGEST
from tests.slow.google_cloud import GoogleCloud, container_of
from tests.slow.private_git import PrivateGit
from tests.slow.tools import commit_all, tool


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree as a commit, so that the test sees uncommitted changes too."""
    folder = tmp_path_factory.mktemp("repository")
    names = tool("git", "-C", ROOT, "ls-files", "-z", "--cached", "--others", "--exclude-standard")
    for name in filter(lambda name: (ROOT / name).is_file(), names.split("\0")):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, folder / name)
    return commit_all(folder)


@pytest.fixture(scope="module")
def scripts(tmp_path_factory):
    """One environment for all tests: its dependencies take a minute to install."""
    folder = tmp_path_factory.mktemp("environment")
    tool(sys.executable, "-m", "venv", folder)
    yield folder / "bin"
    shutil.rmtree(folder)


def from_wheel(scripts, repository, folder):
    tool(scripts / "pip", "wheel", "--no-deps", "--wheel-dir", folder / "dist", repository)
    return next((folder / "dist").glob("*.whl"))


def from_git(scripts, repository, folder):
    return f"git+{repository.as_uri()}"


def rows(scripts, database, sql):
    """Read with the DuckDB that wrote the file, which can be newer than the locked one."""
    code = (
        "import duckdb, json, sys; "
        "print(json.dumps(duckdb.connect(sys.argv[1]).execute(sys.argv[2]).fetchall(), default=str))"
    )
    return json.loads(tool(scripts / "python", "-c", code, database, sql))


def init(command, folder, pythonpath=""):
    env = clean_environment() | {"PYTHONPATH": str(pythonpath)}
    subprocess.run([*command, "init"], cwd=folder, env=env, check=True)
    return folder


def package(name):
    return {"dbt_project.yml": f"name: {name}\n", f"models/from_{name}.sql": f"select 'from_{name}' as word"}


@pytest.mark.parametrize("source", [from_git, from_wheel])
def test_the_installed_command_builds_a_project_in_another_folder(source, scripts, repository, job):
    tool(scripts / "pip", "uninstall", "--yes", "dbt-job-runner")
    tool(scripts / "pip", "install", "--no-compile", source(scripts, repository, job.folder))
    job.command = [scripts / "dbt-runner"]
    job.copy_project(EXAMPLE).drop_trigger()

    run = job.run(PYTHONPATH="").expect("succeeded", 0)

    assert run.statuses == EVERYTHING
    assert contents(partial(rows, scripts, job.database), "main") == FIRST_BUILD
    assert not job.trigger.exists()
    location = tool(scripts / "python", "-I", "-c", "import runner; print(runner.__file__)")
    assert Path(location.strip()).is_relative_to(scripts.parent)

    installed, checkout = job.folder / "installed", job.folder / "checkout"
    for folder in (installed, checkout):
        write(folder, {"dbt_project.yml": "profile: shop"})
    init(job.command, installed)
    init([scripts / "python", "-m", "runner"], checkout, pythonpath=repository)
    assert snapshot(installed) == snapshot(checkout)
    tool(scripts / "pip", "install", "--no-index", "--target", job.folder / "site", *installed.glob("cloudrun/*/*.whl"))
    # Version 0.1 left no record, so the package must carry one.
    shutil.rmtree(installed / "cloudrun/init-base")
    assert b"init --upgrade" in subprocess.check_output([*job.command, "init"], cwd=installed)


def test_a_text_file_in_a_bucket_starts_the_installed_job_on_bigquery(scripts, repository, job, gcs, bigquery):
    tool(scripts / "pip", "uninstall", "--yes", "dbt-job-runner")
    tool(scripts / "pip", "install", "--no-compile", from_wheel(scripts, repository, job.folder))
    job.copy_project(EXAMPLE).command = [scripts / "dbt-runner"]
    shutil.copy(CLOUDRUN / "profiles.yml", job.project)
    job.env |= {
        "DBT_RUNNER_TRIGGER": f"gs://{BUCKET}/signal/execute.txt",
        "DBT_RUNNER_STORE": None,
    }
    gcs.put("signal/execute.txt", b"go")

    assert job.run(PYTHONPATH="").expect("succeeded", 0).statuses == EVERYTHING
    assert contents(bigquery.rows, bigquery.dataset) == FIRST_BUILD
    assert gcs.names("signal/") == []


def test_init_in_a_monorepo_then_cloud_build_then_the_job(scripts, repository, job, gcs, bigquery, tmp_path):
    """A monorepo with another image. Its project has a private and a local package, and secrets lie about."""
    if not (scripts / "dbt-runner").exists():
        tool(scripts / "pip", "install", "--no-compile", from_wheel(scripts, repository, job.folder))
    token, password = uuid.uuid4().hex, uuid.uuid4().hex
    theirs, project = tmp_path / "theirs", tmp_path / "theirs" / "data warehouse"
    write(theirs / "nearby", package("nearby"))
    web = {"Dockerfile": "FROM scratch\nCOPY web /web\n", "web/package.json": "{}", "web/vault.txt": password}
    write(theirs, web | {".dockerignore": "data warehouse\nnearby\nweb/vault.txt\n"})
    write(tmp_path / "private", package("git"))
    with PrivateGit(tmp_path / "private", token) as git, GoogleCloud(tmp_path) as google:
        url = git.url.replace("//", "//git:{{ env_var('DBT_ENV_SECRET_GIT_CREDENTIAL') }}@") + "/private.git"
        union = "select * from {{ ref('from_git') }} union all select * from {{ ref('from_nearby') }}"
        files = {
            "dbt_project.yml": "\ufeffname: shop\r\nprofile: 'shop-prod'\r\n",
            "packages.yml": f'packages: [{{git: "{url}", revision: v1}}, {{local: ../nearby}}]',
            "models/logs/words.sql": union + " -- {{ env_var('ONLY_THE_JOB_HAS_THIS') }} {{ env_var('AREA') }}",
            ".env": f"PASSWORD={password}",
        }
        write(project, files)
        (project / "dbt_project.yml").chmod(0o600)
        key = json.loads(write_key_file(project / "demo-0123456789ab.json", git.url).read_text())
        init([scripts / "dbt-runner"], commit_all(theirs) / project.name)

        google.secrets["git-token"] = f"{token}\n"
        google.jobs["dbt-runner"] = yaml.safe_load((theirs / "cloudrun/job.yaml").read_bytes())
        build = CloudBuild(theirs, google, tmp_path, image="packages", config="cloudrun/cloudbuild.yaml")
        submit = ["gcloud", "builds", "submit", "--project=a", "--gcs-source-staging-dir=gs://b/c"]
        submit += ["--config=cloudrun/cloudbuild.yaml", "--ignore-file=cloudrun/.gcloudignore"]
        subprocess.run(submit, cwd=theirs, env=google.env, check=True)
        passed = build.run(
            _GIT_TOKEN_SECRET="git-token", _DATASET=bigquery.dataset, _VARS="{region: north}", _ENV="AREA=a+%26+b"
        )

    assert passed, build.log
    with tarfile.open(fileobj=io.BytesIO(google.source)) as upload:
        names = {Path(name).name for name in upload.getnames()}
    assert {"words.sql", "Dockerfile.dockerignore"} <= names
    assert not names & {".env", "demo-0123456789ab.json", "vault.txt"}
    tool("buildah", "build", f"--output=type=local,dest={tmp_path / 'web-image'}", theirs)
    assert set(snapshot(tmp_path / "web-image")) == {"web/package.json"}

    assert "words" in build.log and token not in build.log
    container = container_of(google.jobs["dbt-runner"])
    assert container["image"].endswith(DIGEST)

    image = images.tag_of("packages")
    job.env = {entry["name"]: entry["value"] for entry in container["env"]} | job.env
    job.env |= {"DBT_RUNNER_TRIGGER": f"gs://{BUCKET}/inbox/ready", "DBT_VARS": "{region: north}", "AREA": "a & b"}
    # As job.yaml says, its record repeats the job's settings.
    own = {"select": "words", "vars": {"region": "north"}, "trigger": job.env["DBT_RUNNER_TRIGGER"]}
    own["env"] = {
        name: job.env.get(name, "") for name in ("DBT_BIGQUERY_PROJECT", "DBT_BIGQUERY_DATASET", "DBT_PROFILE")
    }
    own["variables"] = {"AREA": job.env["AREA"], "ONLY_THE_JOB_HAS_THIS": None}
    job.env["DBT_RUNNER_DEPLOYED"] = json.dumps(json.loads(job.env["DBT_RUNNER_DEPLOYED"]) | own)
    gcs.put("inbox/ready")
    store = f"gs://{BUCKET}/store/"
    with images.Container(job, image, DBT_SELECT="words", DBT_RUNNER_STORE=store, ONLY_THE_JOB_HAS_THIS="1") as run:
        run.expect("succeeded", 0)

    # Built with the job's own values, 1 being the build's stand-in, so the very first run is warm.
    assert [event["cache_used"] for event in run.events("parse")] == [True]
    assert sorted(bigquery.rows("select word from {dataset}.words")) == [("from_git",), ("from_nearby",)]
    assert gcs.names("inbox/") == []

    # As the checks of pull requests run it: production's variables arrive only in JOB_ENV.
    shared = {name: job.env.pop(name) for name in ("AREA", "DBT_VARS", "DBT_BIGQUERY_DATASET")}
    shared |= {"DBT_RUNNER_PRODUCTION_STORE": store, "DBT_RUNNER_STORE": f"gs://{BUCKET}/ci/"}
    del job.env["DBT_RUNNER_TRIGGER"]
    check = ["/app/cloudrun/image/steps.py", "run", "ci", "--pr", "7", "--summary", "/data/summary.md"]
    (out := tmp_path / "out").mkdir()
    given = {"JOB_ENV": urlencode(shared), "ONLY_THE_JOB_HAS_THIS": "1"}
    with images.Container(job, image, *check, mount=out, entrypoint="python", **given) as run:
        run.expect("succeeded", 0)
    # It is the code that production built, so nothing differs.
    assert run.statuses == {}
    assert (out / "summary.md").read_text().startswith("<!-- dbt-runner ci -->\n")

    assert images.places_with(image, [token, password, key["private_key"].splitlines()[3]]) == []
    settings = {line.partition("=")[0] for line in images.inspect(image)["Config"]["Env"]}
    assert not settings & {"DBT_TARGET", "DBT_VARS", "DBT_BIGQUERY_PROJECT", "DBT_BIGQUERY_DATASET"}
