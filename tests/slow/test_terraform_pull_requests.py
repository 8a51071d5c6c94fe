"""The Terraform module's account for pull requests."""

import json
import re
import shlex
from urllib.parse import parse_qsl

import pytest

from runner.cli.init.template import GITHUB_CHECK
from tests.rig.processes import ROOT
from tests.slow.tofu import Tofu, copy_module

TAXONOMY = "projects/demo-project/locations/us/taxonomies/1"
ACCOUNT = "projects/demo-project/serviceAccounts/dbt-runner-ci@demo-project.iam.gserviceaccount.com"
PRODUCTION = {
    "project": "demo-project",
    "dataset": "analytics",
    "extra_datasets": ["snapshots"],
    "source_datasets": ["raw", "ours.crm", "finance.books"],
    "external_files": ["gs://exports/crm/*", "gs://partner/feed/*"],
    "administered": ["ours.crm", "gs://exports"],
    "policy_taxonomies": [TAXONOMY],
    "webhook_secret": "slack",
    "git_token_secret": "git-token",
    "env": {"AREA": 'a,b "c" $(d)&', "DBT_RUNNER_BEFORE": "run-operation stage"},
    "secrets": {"SALT": "salt"},
    "vars": {"days": 3},
    "jobs": {"daily": {"trigger": "gs://landing/_READY"}},
}
GITHUB = {"github_repository_id": 123456789012, "max_bytes_billed": "50GB", "vars": {"ids": [1]}, "env": {"N": 2}}
READS = [
    "ci bigquery.jobUser project demo-project",
    "ci bigquery.datasets.create,bigquery.jobs.list project demo-project",
    *(f"ci bigquery.dataViewer dataset demo-project.{name}" for name in ("analytics", "snapshots", "raw")),
    "ci bigquery.dataViewer dataset ours.crm",
    "ci storage.objectViewer bucket demo-project-dbt-runner-store",
    "ci storage.objectViewer bucket exports",
]


@pytest.fixture(scope="module")
def tofu(tmp_path_factory):
    return Tofu(copy_module(tmp_path_factory.mktemp("pull-requests") / "module")).init()


@pytest.fixture(scope="module")
def without(tofu):
    return tofu.plan(tofu.given(PRODUCTION))


@pytest.fixture(scope="module")
def plan(tofu):
    return tofu.plan(tofu.given(PRODUCTION | {"pull_requests": GITHUB}))


def test_the_option_adds_exactly_these_grants_and_no_key(plan, without):
    own = [
        "ci storage.objectUser bucket demo-project-dbt-runner-ci",
        f"github iam.workloadIdentityUser account {ACCOUNT}",
    ]
    assert plan.grants() == sorted(without.grants() + READS + own)
    assert [each for each in plan.resources if each["type"] == "google_service_account_key"] == []
    assert [each["address"] for each in without.resources if re.match("ci|github", each["name"])] == []
    added = set(plan.outputs["owner_commands"].splitlines()) - set(without.outputs["owner_commands"].splitlines())
    assert sorted(re.search(r"roles/([\w.]+)", line)[1] for line in added if "dbt-runner-ci@" in line) == [
        "bigquery.dataViewer",
        "storage.objectViewer",
    ]


def test_cloud_build_and_policy_tags_add_exactly_these(tofu, without):
    plan = tofu.plan(tofu.given(PRODUCTION | {"pull_requests": {"cloud_build": True, "read_policy_tags": True}}))
    own = ["ci storage.admin bucket demo-project-dbt-runner-ci"]
    own += [f"ci datacatalog.{role} taxonomy {TAXONOMY}" for role in ("viewer", "categoryFineGrainedReader")]
    assert plan.grants() == sorted(without.grants() + READS + own)
    assert plan.all("iam_workload_identity_pool", "github") == {}
    docs = (ROOT / "docs/pull-requests-setup.md").read_text()
    roles = {role for grant in [*READS, *own] for role in grant.split()[1].split(",")}
    assert [role for role in roles if f"`{role}`" not in docs] == []


def test_everything_in_its_own_store_expires(plan):
    (rule,) = plan.one("storage_bucket", "ci")["lifecycle_rule"]
    assert (rule["action"][0]["type"], rule["condition"][0]["age"]) == ("Delete", 30)
    assert not rule["condition"][0]["matches_prefix"]


def test_only_the_repositorys_pull_requests_sign_in_and_get_productions_variables(tofu):
    records = tofu.apply_on_mocks(PRODUCTION | {"pull_requests": GITHUB})
    (state,) = (record["test_state"]["values"] for record in records if record["type"] == "test_state")
    made = {each["address"]: each["values"] for each in state["root_module"]["resources"]}

    provider = made["google_iam_workload_identity_pool_provider.github[0]"]
    assert provider["oidc"][0]["issuer_uri"] == "https://token.actions.githubusercontent.com"
    assert provider["attribute_condition"] == (
        "assertion.repository_id == '123456789012' && assertion.event_name == 'pull_request'"
    )
    assert made["google_service_account_iam_member.github[0]"]["member"] == (
        "principalSet://iam.googleapis.com/POOL/attribute.repository_id/123456789012"
    )
    commands = map(shlex.split, state["outputs"]["github_commands"]["value"].splitlines())
    variables = {name: value for _, _, _, name, _, value in commands}
    assert set(variables) == set(re.findall(r"vars\.(\w+)", (ROOT / GITHUB_CHECK).read_text()))
    assert variables["DBT_CI_PROVIDER"] == "POOL/providers/github"
    assert re.fullmatch(r"[\w%+=&.~-]+", variables["DBT_CI_ENV"])
    env = dict(parse_qsl(variables["DBT_CI_ENV"]))
    assert json.loads(env.pop("DBT_VARS")) == {"days": 3, "ids": [1]}
    assert env == {
        "AREA": PRODUCTION["env"]["AREA"],
        "N": "2",
        "DBT_BIGQUERY_PROJECT": "demo-project",
        "DBT_BIGQUERY_DATASET": "analytics",
        "DBT_BIGQUERY_LOCATION": "US",
        "DBT_RUNNER_STORE": "gs://demo-project-dbt-runner-ci/",
        "DBT_RUNNER_PRODUCTION_STORE": "gs://demo-project-dbt-runner-store/",
        "DBT_RUNNER_MAX_BYTES_BILLED": "50GB",
    }


def test_one_plan_names_every_bad_setting(tofu):
    bad = {
        "github_repository_id": "acme/shop",
        "max_bytes": 1,
        "max_bytes_billed": "0",
        "cloud_build": "yes",
        "vars": "a",
    }
    bad["env"] = {"DBT_RUNNER_STORE": "gs://other", "DBT_ENV_SECRET_A": "hunter2"}
    jobs = {"daily": {"trigger": "gs://demo-project-dbt-runner-ci/_READY"}}
    (error,) = tofu.errors(PRODUCTION | {"pull_requests": bad, "jobs": jobs})
    assert {line.split()[1] for line in error.splitlines()} == {*bad, *bad["env"], "trigger"} - {"env"}
    assert "hunter2" not in error
    assert "Set pull_requests to a map" in "".join(tofu.errors(PRODUCTION | {"pull_requests": True}))
