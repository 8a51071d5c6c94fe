"""docs/environments.md: two deployments in one configuration, and one image for both."""

import re
import subprocess

import pytest

from tests.rig.processes import ROOT
from tests.slow.cloud_build import CloudBuild
from tests.slow.docker import DIGEST
from tests.slow.google_cloud import GoogleCloud, container_of, labelled_job
from tests.slow.tofu import Tofu, copy_module

STAGING = "us-central1-docker.pkg.dev/acme-staging/dbt-runner/dbt"


@pytest.fixture(scope="module")
def plan(tmp_path_factory):
    folder = tmp_path_factory.mktemp("environments")
    copy_module(folder / "terraform")
    (folder / "environments").mkdir()
    (code,) = re.findall(r"^```hcl\n(.*?)^```", (ROOT / "docs/environments.md").read_text(), re.MULTILINE | re.DOTALL)
    (folder / "environments/main.tf").write_text(code)
    return Tofu(folder / "environments").init().plan()


@pytest.fixture
def google(tmp_path):
    with GoogleCloud(tmp_path) as google:
        google.jobs = {"daily": labelled_job("daily", "dbt-runner")}
        yield google


def test_the_only_grant_between_the_two_lets_productions_build_read_stagings_images(plan):
    crossing = [
        (each["module_address"], values["role"], values["member"], values["repository"])
        for each in plan.resources
        if "acme-staging" in str(values := each["change"]["after"]) and "acme-prod" in str(values)
    ]
    member = "serviceAccount:dbt-runner-build@acme-prod.iam.gserviceaccount.com"
    assert crossing == [("module.production", "roles/artifactregistry.reader", member, "dbt-runner")]


def test_promoting_builds_nothing_and_moves_the_jobs_to_a_copy_of_their_own(plan, google, tmp_path):
    command = f"DIGEST={DIGEST}; {plan.outputs['promote_production']} --async"
    subprocess.run(["bash", "-c", command], cwd=ROOT, env=google.env, check=True)
    (submitted,) = (request.json() for request in google.received("POST", "/projects/acme-prod/.*/builds$"))
    build = CloudBuild(ROOT, google, tmp_path)

    assert build.run(**submitted["substitutions"]), build.log

    own = "us-central1-docker.pkg.dev/demo-project/dbt-runner/dbt"
    assert [call[0] for call in build.docker_calls[:4]] == ["pull", "tag", "tag", "run"]
    assert build.docker_calls[0] == ["pull", f"{STAGING}@{DIGEST}"]
    assert container_of(google.jobs["daily"])["image"] == f"{own}@{DIGEST}"
    assert build.docker_calls[-1] == ["push", f"{own}:deployed-daily"]


@pytest.mark.parametrize("image", [f"{STAGING}:latest", f"{STAGING}@"])
def test_only_a_digest_is_promoted(google, tmp_path, image):
    build = CloudBuild(ROOT, google, tmp_path)

    assert not build.run(_PROMOTE=image)

    assert "does not end in a digest" in build.log and build.docker_calls == []
