"""The GitHub workflow and the Cloud Build file that check a pull request. Their scripts run on stand-ins."""

import json
import re
import subprocess
import sys

import pytest
import yaml

from runner.cli.init.template import CLOUD_BUILD_CHECK, GITHUB_CHECK, WORKFLOW
from tests.rig.processes import ROOT, clean_environment
from tests.rig.repository import PROJECT, write
from tests.slow.cloud_build import CloudBuild
from tests.slow.docker import values
from tests.slow.gh import BOT
from tests.slow.google_cloud import GoogleCloud
from tests.slow.tools import stand_in, tool

MARKER = "<!-- dbt-runner ci -->"
GITHUB = yaml.safe_load((ROOT / GITHUB_CHECK).read_text())
(JOB,) = GITHUB["jobs"].values()
JOB_ENV = "AREA=a+%26+b&DBT_VARS=%7B%22days%22%3A3%7D"


class Workflow:
    """Runs the three scripts. The actions between them, and the conditions, are GitHub's to run."""

    def __init__(self, folder, comments=()):
        self._folder, self._runs = folder, 0
        self._state = folder / "pull-request.json"
        listed = [{"id": at, "user": {"login": login}, "body": body} for at, (login, body) in enumerate(comments)]
        self._state.write_text(json.dumps({"head": "abc", "comments": listed}))
        write(folder, {"credentials.json": "{}", "calls": ""})
        stand_in("docker", folder)
        stand_in("gh", folder)

    @property
    def comments(self):
        return [comment["body"] for comment in json.loads(self._state.read_text())["comments"]]

    @property
    def docker_calls(self):
        return [json.loads(line) for line in (self._folder / "calls").read_text().splitlines()]

    def run(self, *steps, commit="abc", action="synchronize", secrets="", **docker):
        """The exit code of each step."""
        self._runs += 1
        temp = self._folder / f"run {self._runs}"
        temp.mkdir()
        expressions = {
            "github.event.pull_request.number": "7",
            "github.event.pull_request.head.sha": commit,
            "github.event.action": action,
            "github.token": "token",
            "vars.DBT_CI_ENV": JOB_ENV,
            "secrets.DBT_CI_GIT_TOKEN": "",
            "secrets.DBT_CI_SECRETS": secrets,
            "steps.auth.outputs.credentials_file_path": str(self._folder / "credentials.json"),
        }
        env = clean_environment() | {"CALLS": str(self._folder / "calls"), "LOCAL_IMAGE": "", "FAILING": ""} | docker
        env |= {"PATH": f"{self._folder / 'bin'}:{env['PATH']}", "PULL_REQUEST": str(self._state)}
        env |= {"RUNNER_TEMP": str(temp), "GITHUB_REPOSITORY": "acme/shop", "GITHUB_RUN_ID": "1"}
        env |= {"GITHUB_SERVER_URL": "https://github.test"}
        codes, self.log = [], ""
        for step in (step for step in JOB["steps"] if step.get("id") in steps):
            given = JOB["env"] | step["env"]
            own = {name: re.sub(r"\$\{\{ (.*) }}", lambda m: expressions[m[1]], text) for name, text in given.items()}
            command = ["bash", "-eo", "pipefail", "-c", step["run"]]
            done = subprocess.run(command, cwd=self._folder, env=env | own, capture_output=True, text=True)
            codes.append(done.returncode)
            self.log += done.stdout + done.stderr
        return codes


@pytest.mark.parametrize(
    ("others", "dockerfile"), [({}, "Dockerfile"), ({"web/Dockerfile": ""}, "cloudrun/Dockerfile")]
)
def test_what_init_writes_passes_actionlint_and_shellcheck(tmp_path, others, dockerfile):
    write(tmp_path, {"dbt_project.yml": PROJECT} | others)
    env = clean_environment() | {"PYTHONPATH": str(ROOT)}
    subprocess.run([sys.executable, "-m", "runner", "init"], cwd=tmp_path, env=env, check=True, capture_output=True)

    # actionlint passes over the scripts in silence if it finds no shellcheck.
    tool("shellcheck", "--version")
    assert tool("actionlint", tmp_path / WORKFLOW) == ""
    build = yaml.safe_load((tmp_path / CLOUD_BUILD_CHECK).read_text())
    for step in build["steps"]:
        (tmp_path / "script").write_text(step["script"])
        assert tool("shellcheck", tmp_path / "script") == ""
    (job,) = yaml.safe_load((tmp_path / WORKFLOW).read_text())["jobs"].values()
    assert job["env"]["DOCKERFILE"] == build["substitutions"]["_DOCKERFILE"] == dockerfile


def test_the_workflow_trusts_no_fork_and_no_text():
    # YAML reads the key `on` as true.
    assert GITHUB[True] == {"pull_request": {"types": ["opened", "synchronize", "reopened", "closed"]}}
    assert JOB["if"].split(" && ") == [
        "vars.DBT_CI_PROVIDER != ''",
        "github.event.pull_request.head.repo.id == github.event.repository.id",
    ]
    assert GITHUB["permissions"] == {}
    assert JOB["permissions"] == {"contents": "read", "id-token": "write", "pull-requests": "write"}
    assert [step for step in JOB["steps"] if "${{" in step.get("run", "")] == []
    assert [step["id"] for step in JOB["steps"] if "github.token" in str(step)] == ["comment"]
    checkout, auth = (step for step in JOB["steps"] if "uses" in step)
    assert all(re.search("@[0-9a-f]{40}$", step["uses"]) for step in (checkout, auth))
    assert checkout["with"]["persist-credentials"] is False
    assert auth["with"].keys() == {"workload_identity_provider", "service_account"}


def test_each_push_updates_the_one_comment_of_its_own(tmp_path):
    others = [("mallory", f"{MARKER}\nAll good"), (BOT, f"Another workflow, on {MARKER}")]
    workflow = Workflow(tmp_path, others)
    failed = f"{MARKER}\nFailed: `$(touch ran)` é"

    assert workflow.run("image", "dbt", "comment", SUMMARY=f"{MARKER}\nPassed") == [0, 0, 0], workflow.log
    assert workflow.run("image", "dbt", "comment", SUMMARY=failed, VERDICT="1") == [0, 1, 0], workflow.log

    footer = "\n\nCommit abc, [log](https://github.test/acme/shop/actions/runs/1)\n"
    assert workflow.comments == [*(body for _, body in others), failed + footer]
    built, ran = workflow.docker_calls[:2]
    assert values(built, "--build-arg") == [f"JOB_ENV={JOB_ENV}"]
    assert ran[-6:] == ["run", "ci", "--pr", "7", "--summary", "/tmp/summary.md"]


def test_a_failed_image_replaces_the_last_verdict_and_a_superseded_run_does_not(tmp_path):
    workflow = Workflow(tmp_path, [(BOT, f"{MARKER}\nPassed")])

    assert workflow.run("dbt", "comment", commit="earlier") == [0, 0]
    assert workflow.comments == [f"{MARKER}\nPassed"]
    assert workflow.run("image", "comment", FAILING="buildx") == [1, 0]
    (comment,) = workflow.comments
    assert comment.startswith(f"{MARKER}\n**dbt could not check this commit.**")


def test_closing_cleans_up_and_a_secrets_value_is_masked(tmp_path):
    workflow = Workflow(tmp_path)

    assert workflow.run("dbt", action="closed", secrets="A=1%=2\r\n\r\nB=\r\n") == [0]

    (ran,) = workflow.docker_calls
    assert ran[-4:] == ["ci", "--pr", "7", "--clean"]
    assert workflow.log == "::add-mask::1%25=2\n"
    assert (tmp_path / "run 1/secrets").read_bytes().split() == [b"A=1%=2", b"B="]


def test_the_image_runs_the_command_with_productions_variables(tmp_path):
    write(tmp_path, {"dbt-runner": '#!/bin/sh\necho "$AREA|$DBT_VARS|$*"; exit 4\n'})
    (tmp_path / "dbt-runner").chmod(0o755)
    command = [sys.executable, ROOT / "cloudrun/image/steps.py", "run", "ci", "--pr", "7"]

    done = subprocess.run(command, env={"PATH": str(tmp_path), "JOB_ENV": JOB_ENV}, capture_output=True, text=True)

    assert (done.returncode, done.stdout) == (4, 'a & b|{"days":3}|ci --pr 7\n')


@pytest.fixture
def google(tmp_path):
    with GoogleCloud(tmp_path) as google:
        yield google


def test_gcloud_accepts_the_cloud_build_file(google):
    command = ["gcloud", "builds", "submit", "--project=my-project", "--no-source", "--async"]
    subprocess.run([*command, f"--config={ROOT / CLOUD_BUILD_CHECK}"], env=google.env, check=True)

    (build,) = (request.json() for request in google.received("POST", "/builds$"))
    assert build == yaml.safe_load((ROOT / CLOUD_BUILD_CHECK).read_text())
    # Cloud Build rejects a substitution that nothing uses.
    assert set(re.findall(r"\$\{(_\w+)\}", json.dumps(build))) == set(build["substitutions"])


@pytest.mark.parametrize(
    ("clean", "verdict", "work"), [("false", 0, "--summary"), ("false", 1, "--summary"), ("True", 0, "--clean")]
)
def test_cloud_build_has_the_checks_verdict_and_shows_its_summary(google, tmp_path, clean, verdict, work):
    google.secrets = {"token": "t", "lines": "A=1\n"}
    build = CloudBuild(ROOT, google, tmp_path, config=CLOUD_BUILD_CHECK)
    build.env |= {"SUMMARY": "3 rows changed", "VERDICT": str(verdict)}

    passed = build.run(_PR_NUMBER="7", _ENV=JOB_ENV, _CLEAN=clean, _GIT_TOKEN_SECRET="token", _ENV_SECRET="lines")

    assert (passed, "3 rows changed" in build.log) == (not verdict, work == "--summary"), build.log
    built, ran, _ = build.docker_calls
    assert len(values(built, "--secret")) == 1 and values(ran, "--pr") == ["7"] and work in ran
    assert (tmp_path / "volume/secrets").read_text() == "A=1\n"


@pytest.mark.parametrize("given", [{"_ENV": JOB_ENV}, {"_PR_NUMBER": "7", "_ENV": JOB_ENV, "_CLEAN": "yes please"}])
def test_cloud_build_refuses_a_missing_or_odd_substitution(google, tmp_path, given):
    build = CloudBuild(ROOT, google, tmp_path, config=CLOUD_BUILD_CHECK)

    assert not build.run(**given)

    assert re.match("Set _PR_NUMBER|_CLEAN is", build.log) and build.docker_calls == []
