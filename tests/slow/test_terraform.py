"""The Terraform module, planned offline by OpenTofu with the real Google provider."""

import copy
import itertools
import json
import random
import re
import shlex
import subprocess
from unittest.mock import ANY
from urllib.parse import parse_qsl

import pytest
import yaml

from runner.reporting.overview.document import DOCUMENT, PAGE
from runner.reporting.status import DOCS_PAGE
from runner.settings.options import OPTIONS
from runner.settings.triggers import matches
from runner.state.ledger import LEDGER
from runner.store.location import Location
from tests.rig.processes import ROOT, clean_environment
from tests.rig.repository import REAL_PROJECT, write
from tests.slow.tofu import MODULE, Tofu, copy_module
from tests.slow.tools import settings_of, tool

TAXONOMY = "projects/{}/locations/us/taxonomies/1"
STORE = "demo-project-dbt-runner-store"
COMPOSER = "serviceAccount:composer@other-project.iam.gserviceaccount.com"
RUN_URL = "https://run.googleapis.com/v2/projects/demo-project/locations/us-central1/jobs/dbt-runner-{}:run"
ODD_TRIGGER = 'gs://landing/$sys.now() "a" (b)+|^\\é<.done'
BASE = {"project": "demo-project", "dataset": "analytics", "jobs": {"daily": {}}}
EVERYTHING = BASE | {
    "extra_datasets": ["analytics_snapshots"],
    "existing_datasets": ["analytics_snapshots"],
    "source_datasets": ["raw", "demo-project.raw", "other-project.crm", "analytics", "finance.books"],
    "external_files": ["gs://exports/crm/*", "gs://partner/feed/*"],
    "policy_taxonomies": [TAXONOMY.format("demo-project"), TAXONOMY.format("governance")],
    "administered": ["other-project.crm", "gs://exports"],
    "existing_buckets": ["inbox"],
    "operators": [COMPOSER],
    "webhook_secret": "slack",
    "git_token_secret": "git-token",
    "alert_emails": ["data@example.com"],
    "lakehouse_bucket": "lake",
    "lakehouse_files": "gs://lake/raw/*.csv",
    "jobs": {
        "hourly": {"select": "tag:hourly,tag:a b", "schedule": "0 * * * *", "vars": {"days": 3, "ids": ["a"]}},
        "daily": {"selector": "daily", "schedule": "30 6 * * *", "time_zone": "Europe/Oslo", "vars": "{days: 1}"},
        "weekly": {
            "exclude": "tag:slow",
            "schedule": "0 3 * * SUN",
            "full_refresh": True,
            "max_bytes_billed": "500GB",
            "alert_on_warnings": True,
            "cpu": 2,
            "memory": "8Gi",
            "timeout": "5h30m",
            "retries": 0,
            "env": {"DBT_BIGQUERY_THREADS": 16},
            "secrets": {"DBT_ENV_SECRET_SALT": "projects/123/secrets/salt"},
        },
        "polled": {
            "trigger": "gs://lake/raw/_READY",
            "schedule": "*/15 8-18 * * 1-5",
            "select": "a b",
            "upstream": False,
            "upstream_stop": "tag:daily tag:weekly",
            "reuse": "all",
            "audit_columns": ["_loaded_at", "run_id"],
            "env": {"DBT_RESOURCE_TYPES": "model seed", "DBT_ENGINE_EVENT_TIME_START": "2026-01-01"},
        },
        "orders": {
            "trigger": "gs://inbox/orders/",
            "on_upload": True,
            "overdue_after": "2d",
            "env": {"DBT_RUNNER_NODES": "model.shop.orders", "DBT_RUNNER_UPSTREAM": False},
        },
        "odd": {"trigger": ODD_TRIGGER, "on_upload": True},
        "manual": {"select": None},
    },
}


@pytest.fixture(scope="module")
def tofu(tmp_path_factory):
    return Tofu(copy_module(tmp_path_factory.mktemp("terraform") / "module")).init()


@pytest.fixture(scope="module")
def plan(tofu):
    return tofu.plan(tofu.given(EVERYTHING))


def always_granted(*jobs):
    return [
        "run bigquery.jobUser project demo-project",
        f"run storage.objectUser bucket {STORE}",
        "build run.viewer project demo-project",
        "build storage.admin bucket demo-project-dbt-runner-builds",
        "build artifactregistry.writer repository dbt-runner",
        "build iam.serviceAccountUser account "
        "projects/demo-project/serviceAccounts/dbt-runner-run@demo-project.iam.gserviceaccount.com",
        *(f"build run.developer job dbt-runner-{job}" for job in jobs),
    ]


WATCH_GRANTS = [
    f"watch {role} project demo-project" for role in ("logging.logWriter", "monitoring.viewer", "workflows.invoker")
] + ["workflows_agent workflows.serviceAgent project demo-project"]


def test_it_is_valid_and_formatted(tofu):
    assert json.loads(tofu.output("validate", "-json"))["diagnostics"] == []
    tofu.output("fmt", "-check", "-diff")


def test_the_example_needs_only_a_project(tofu):
    plan = tofu.plan("-var-file=terraform.tfvars.example", "-var=project=demo-project")
    own = ["run bigquery.dataOwner dataset demo-project.analytics", "invoke run.invoker job dbt-runner-daily"]
    assert plan.grants() == sorted(always_granted("daily") + WATCH_GRANTS + own)
    env = plan.env("daily")
    record = json.loads(env.pop("DBT_RUNNER_DEPLOYED"))
    assert (record["target"], record["vars"], record["env"]["DBT_BIGQUERY_DATASET"]) == ("", {}, "analytics")
    assert env == {
        "DBT_BIGQUERY_PROJECT": "demo-project",
        "DBT_BIGQUERY_DATASET": "analytics",
        "DBT_BIGQUERY_LOCATION": "US",
        "DBT_RUNNER_STORE": f"gs://{STORE}/",
    }


def test_what_init_writes_in_a_monorepo_plans_once_its_blanks_are_filled(job):
    write(job.folder / "repo", REAL_PROJECT | {"web/Dockerfile": ""})
    command = [*job.command, "init"]
    subprocess.run(command, cwd=job.folder / "repo", env=clean_environment() | {"PYTHONPATH": str(ROOT)}, check=True)
    tofu = Tofu(job.folder / "repo/cloudrun/terraform").init()
    tfvars = tofu.folder / "terraform.tfvars"
    assert "env: AREA is still SET_ME" in "".join(tofu.errors({}))

    tfvars.write_text(tfvars.read_text().replace("SET_ME", "north"))
    plan = tofu.plan()

    assert set(plan.outputs["jobs"]) == {"hourly", "run-nightly", "15min"}
    assert "run bigquery.dataOwner dataset acme-prod.warehouse_marts" in plan.grants()
    assert "finance.books" in plan.outputs["owner_commands"]
    assert "--config cloudrun/cloudbuild.yaml --ignore-file cloudrun/.gcloudignore " in plan.outputs["build_command"]


def test_as_a_child_module_it_uses_the_callers_provider(tmp_path):
    copy_module(tmp_path / "child")
    root = {
        "terraform": {"required_providers": {"google": {"source": "hashicorp/google"}}},
        "provider": {"google": {"default_labels": {"team": "data"}}},
        # A module with a provider block of its own could not take a count.
        "module": {"dbt": BASE | {"source": "./child", "count": 1}},
        "output": {"jobs": {"value": "${module.dbt[0].jobs}"}},
    }
    (tmp_path / "main.tf.json").write_text(json.dumps(root))
    plan = Tofu(tmp_path).init().plan()
    assert plan.one("storage_bucket", "store")["terraform_labels"]["team"] == "data"
    assert plan.outputs["jobs"] == {"daily": "dbt-runner-daily"}
    assert plan.grants() == sorted([*always_granted("daily"), "run bigquery.dataOwner dataset demo-project.analytics"])


def test_the_exact_grants(plan):
    jobs = EVERYTHING["jobs"]
    own = [
        "run bigquery.dataOwner dataset demo-project.analytics",
        "run bigquery.dataOwner dataset demo-project.analytics_snapshots",
        "run bigquery.dataViewer dataset demo-project.raw",
        "run bigquery.rowAccessPolicies.list dataset demo-project.raw",
        "run bigquery.dataViewer dataset other-project.crm",
        "run bigquery.connectionAdmin connection dbt-runner-lakehouse",
        "run storage.objectViewer bucket exports",
        *(f"run storage.objectUser bucket {bucket}" for bucket in ("lake", "inbox", "landing")),
        "run secretmanager.secretAccessor secret demo-project/slack",
        "run secretmanager.secretAccessor secret 123/salt",
        "build secretmanager.secretAccessor secret demo-project/git-token",
        *(f"invoke run.invoker job dbt-runner-{job}" for job in jobs if job != "manual"),
        "invoke eventarc.eventReceiver project demo-project",
        "invoke workflows.invoker project demo-project",
        *(f"{agent}_agent {agent}.serviceAgent project demo-project" for agent in ("eventarc", "pubsub")),
        "pubsub iam.serviceAccountTokenCreator account "
        "projects/demo-project/serviceAccounts/dbt-runner-invoke@demo-project.iam.gserviceaccount.com",
        f"run datacatalog.viewer taxonomy {TAXONOMY.format('demo-project')}",
        f"run datacatalog.categoryFineGrainedReader taxonomy {TAXONOMY.format('demo-project')}",
        "storage_agent pubsub.publisher project demo-project",
        "connection storage.objectUser bucket lake",
        "connection storage.legacyBucketReader bucket lake",
        "connection storage.legacyBucketWriter bucket lake",
        "connection storage.legacyObjectOwner bucket lake",
        *(f"composer run.jobsExecutorWithOverrides job dbt-runner-{job}" for job in jobs),
        "composer run.viewer project demo-project",
        f"composer storage.objectViewer bucket {STORE}",
    ]
    assert plan.grants() == sorted(always_granted(*jobs) + WATCH_GRANTS + own)
    assert [grant for grant in plan.grants() if re.search(r"(?i)(admin|editor|owner)\S* project ", grant)] == []


def test_data_that_others_administer_gets_a_command_and_no_grant(tofu, plan):
    member = "serviceAccount:dbt-runner-run@demo-project.iam.gserviceaccount.com"
    taxonomy = f"gcloud data-catalog taxonomies add-iam-policy-binding {TAXONOMY.format('governance')}"
    assert [grant for grant in plan.grants() if re.search("finance|partner|governance", grant)] == []
    query, *others = plan.outputs["owner_commands"].splitlines()
    assert shlex.split(query) == [
        *("bq", "query", "--project_id", "finance", "--nouse_legacy_sql"),
        f'GRANT `roles/bigquery.dataViewer` ON SCHEMA `finance.books` TO "{member}"',
    ]
    assert others == [
        f"gcloud storage buckets add-iam-policy-binding gs://partner --member {member} "
        "--role roles/storage.objectViewer --condition None",
        f"{taxonomy} --member {member} --role roles/datacatalog.categoryFineGrainedReader",
        f"{taxonomy} --member {member} --role roles/datacatalog.viewer",
    ]

    far = tofu.plan(tofu.given(BASE | {"source_datasets": ["bigquery-public-data.x"], "extra_datasets": ["mart.y"]}))
    assert set(far.all("bigquery_dataset_access", "run")) == {"demo-project.analytics"}
    assert set(far.all("bigquery_dataset", "written")) == {"analytics"}
    assert re.findall("`(.*?)`", far.outputs["owner_commands"]) == ["roles/bigquery.dataOwner", "mart.y"]


def test_what_needs_a_new_account_or_grant_waits_for_it(tofu, plan):
    agents, after = "google_workload_identity_service_agent.agent", tofu.comes_after(EVERYTHING)
    assert set(plan.all("workload_identity_service_agent", "agent")) == {"workflows", "eventarc", "pubsub"}
    waits = [each["change"]["after"]["create_duration"] for each in plan.resources if each["type"] == "time_sleep"]
    assert waits == ["120s", "120s"]
    assert {agents, "google_bigquery_connection.lakehouse"} <= after["time_sleep.accounts"]
    for grant in ("storage_bucket_iam_member.connection", "project_iam_member.shared"):
        assert "time_sleep.accounts" in after[f"google_{grant}"]
    for grant in ("project_iam_member.shared", "project_iam_member.invoke", "secret_manager_secret_iam_member.run"):
        assert f"google_{grant}" in after["time_sleep.grants"]
    for user in ("workflows_workflow.upload", "workflows_workflow.overdue", "eventarc_trigger.upload"):
        assert "time_sleep.grants" in after[f"google_{user}"]


def test_an_alert_address_can_be_removed_while_a_policy_names_it(plan):
    assert plan.one("monitoring_notification_channel", "email")["force_delete"] is True


def test_two_deployments_share_no_binding_on_the_project(tofu, plan):
    def bindings(plan):
        grants = [each for each in plan.resources if each["type"] == "google_project_iam_member"]
        values = [each["change"]["after"] for each in grants]
        # A member that is unknown until the apply is one of Google's agents, and the same for both.
        return {(each["role"], each.get("member"), str(each["condition"])) for each in values}

    other = tofu.plan(tofu.given(EVERYTHING | {"name": "staging"}))
    assert {"roles/pubsub.publisher", "roles/run.viewer"} <= {role for role, _, _ in bindings(other)}
    assert bindings(plan) & bindings(other) == set()


def state_with(folder, *instances):
    """The option that names a state, whose provider is written as version 0.1 had it."""
    provider = 'provider["registry.terraform.io/hashicorp/google"]'
    resources = [
        {"mode": "managed", "type": kind, "name": name, "provider": provider}
        | {"instances": [{"index_key": key, "attributes": attributes}]}
        for kind, name, key, attributes in instances
    ]
    (folder / "state").write_text(json.dumps({"version": 4, "resources": resources}))
    return f"-state={folder / 'state'}"


def test_an_upgrade_revokes_no_grant_that_may_be_shared(tofu, tmp_path):
    grant = {"id": "a", "project": "demo-project", "role": "roles/run.viewer", "member": COMPOSER}
    old = {"operator": COMPOSER, "storage_agent": 0}
    state = state_with(tmp_path, *(("google_project_iam_member", name, key, grant) for name, key in old.items()))
    after = tofu.plan(tofu.given(BASE), "-refresh=false", state)
    assert [each["change"]["actions"] for each in after.resources if each["name"] in old] == [["forget"]] * 2


def test_a_bucket_of_another_project_cannot_start_a_job(tofu):
    uploads = {"jobs": {"a": {"trigger": "gs://inbox/_READY", "on_upload": True}}, "existing_buckets": ["inbox"]}
    records = tofu.apply_on_mocks(BASE | uploads, bucket_project_number=456)
    (problem,) = (record["diagnostic"]["detail"] for record in records if record["type"] == "diagnostic")
    assert problem.startswith("gs://inbox is not in demo-project")
    assert tofu.apply_on_mocks(BASE | uploads)[-1]["test_summary"]["status"] == "pass"


def test_clean_up_spares_the_tags_of_deployed_images(plan):
    policies = plan.one("artifact_registry_repository", "images")["cleanup_policies"]
    (kept,) = (each["condition"][0] for each in policies if each["action"] == "KEEP" and each["condition"])
    assert (kept["tag_prefixes"], kept["older_than"], kept["newer_than"]) == (["deployed-", "latest"], "", "")


def test_shared_variables_reach_each_job_and_the_build(tofu):
    shared = {"env": {"AREA": 'a,b "c" $(d)&', "N": "1"}, "secrets": {"KEY": "key"}, "vars": {"days": 3, "id": 1}}
    jobs = {"plain": {}, "own": {"env": {"N": 2}, "vars": {"id": 2}}}
    plan = tofu.plan(tofu.given(BASE | shared | {"jobs": jobs}))
    for job, number in ("plain", 1), ("own", 2):
        env = plan.env(job)
        assert (env["AREA"], env["N"], env["KEY"]["secret"]) == (shared["env"]["AREA"], str(number), "key")
        assert json.loads(env["DBT_VARS"]) == {"days": 3, "id": number}
    printed = tool("bash", "-c", "gcloud() { echo ${@: -1}; }; " + plan.outputs["build_command"])
    substitutions = dict(pair.split("=", 1) for pair in printed.strip().split(","))
    assert dict(parse_qsl(substitutions["_ENV"])) == shared["env"] | {"DBT_VARS": '{"days":3,"id":1}'}

    unset = {"env": {"AREA": "SET_ME"}, "vars": {"ids": [1]}, "administered": ["raw"], "jobs": {"a": {"vars": "a: 1"}}}
    (error,) = tofu.errors(BASE | unset)
    assert [line.split(" is ")[0].split(" must ")[0] for line in error.splitlines()] == [
        "jobs.a: vars",
        "env: AREA",
        "administered: raw",
    ]


def test_the_docs_name_each_role_and_setting(plan):
    docs = (ROOT / "docs/terraform.md").read_text()
    names = {grant.split()[1] for grant in plan.grants()} | set(plan.outputs)
    names |= set(re.findall(r'variable "(\w+)"', (MODULE / "variables.tf").read_text()))
    names |= {setting for job in EVERYTHING["jobs"].values() for setting in job}
    assert [name for name in sorted(names) if f"`{name}`" not in docs] == []


def test_a_job_gets_its_settings(plan):
    task = plan.task("weekly")
    assert (task["timeout"], task["max_retries"]) == ("19800s", 0)
    assert task["containers"][0]["resources"][0]["limits"] == {"cpu": "2", "memory": "8Gi"}
    assert plan.env("weekly") == {
        "DBT_RUNNER_DEPLOYED": ANY,
        "DBT_BIGQUERY_PROJECT": "demo-project",
        "DBT_BIGQUERY_DATASET": "analytics",
        "DBT_BIGQUERY_LOCATION": "US",
        "DBT_BIGQUERY_THREADS": "16",
        "DBT_LAKEHOUSE_BUCKET": "lake",
        "DBT_LAKEHOUSE_FILES": "gs://lake/raw/*.csv",
        "DBT_EXCLUDE": "tag:slow",
        "DBT_FULL_REFRESH": "true",
        "DBT_RUNNER_STORE": f"gs://{STORE}/",
        "DBT_RUNNER_MAX_BYTES_BILLED": "500GB",
        "DBT_RUNNER_ALERT_ON_WARNINGS": "true",
        "DBT_RUNNER_WEBHOOK": {"secret": "slack", "version": "latest"},
        "DBT_ENV_SECRET_SALT": {"secret": "projects/123/secrets/salt", "version": "latest"},
    }
    assert plan.env("hourly")["DBT_SELECT"] == "tag:hourly,tag:a b"
    assert OPTIONS["vars"].parse(plan.env("hourly")["DBT_VARS"]) == {"days": 3, "ids": ["a"]}
    assert OPTIONS["vars"].parse(plan.env("daily")["DBT_VARS"]) == {"days": 1}
    assert plan.env("odd")["DBT_RUNNER_TRIGGER"] == ODD_TRIGGER
    polled = settings_of({name: value for name, value in plan.env("polled").items() if isinstance(value, str)})
    assert (polled.selection.upstream, polled.reuse, polled.audit_columns) == (False, "all", ("_loaded_at", "run_id"))


@pytest.mark.parametrize("job", ["polled", "orders", "odd"])
def test_only_a_jobs_own_selection_has_its_trigger(plan, job):
    own = {name: value for name, value in plan.env(job).items() if isinstance(value, str)}
    assert str(settings_of(own).trigger) == EVERYTHING["jobs"][job]["trigger"]
    assert settings_of(own | {"DBT_SELECT": "other", "DBT_RUNNER_NODES": ""}).trigger is None
    assert settings_of(own | {"DBT_RESOURCE_TYPES": "test"}).trigger is None


def test_every_job_tells_its_own_run_from_a_one_off_run(tofu):
    jobs = {
        "plain": {},
        "marker": {"trigger": "gs://landing/signal/execute.txt"},
        "map": {"vars": {"day": "2026-01-31", "big": 1e30, "text": '<a> & "é"'}},
        "text": {"vars": "day: 2026-01-31\nids: [1, 2]"},
        "target": {"env": {"DBT_TARGET": " prod "}},
        "engine": {"env": {"DBT_TARGET": "dev", "DBT_ENGINE_TARGET": "prod"}},
        "stop": {"select": "a", "upstream_stop": "tag:daily"},
        "stop-env": {"select": "a", "env": {"DBT_RUNNER_UPSTREAM_STOP": "tag:daily"}},
        "defers": {"env": {"DBT_DEFER": True, "DBT_STATE": "state"}},
        "defers-to-store": {"select": "a", "env": {"DBT_ENGINE_DEFER": "Yes", "DBT_STATE": "gs://production/"}},
        "defers-not": {"env": {"DBT_DEFER": "false"}},
        "filter": {"env": {"DBT_EXCLUDE_RESOURCE_TYPES": "test"}},
        "refresh": {"full_refresh": True},
        "steps": {"before": ["run-operation load --args '{a: 1}'", "source freshness"], "after": []},
        "steps-env": {"env": {"DBT_RUNNER_BEFORE": "run-operation a"}},
        "variable": {"env": {"DAY": 3}, "secrets": {"KEY": "key"}},
    }
    shared = {"env": {"DBT_TARGET": "prod"}, "vars": {"a": 1}, "jobs": {"shared": {}, "merged": {"vars": {"b": 2}}}}
    envs = {}
    for given in ({"jobs": jobs}, shared):
        env, problems = tofu.evaluate("[local.job_env, local.problems]", BASE | given)
        assert problems == []
        envs |= env

    def is_own(env):
        return bool(settings_of(env | {"DBT_RUNNER_NEXT_TRIGGER": "gs://landing/next.done"}).next_triggers)

    assert [job for job, env in envs.items() if not is_own(env)] == []
    for once in ({"DBT_VARS": "other: 1"}, {"DBT_ENGINE_TARGET": "other"}):
        assert [job for job, env in envs.items() if is_own(env | once)] == []
    assert not any(is_own(envs[job] | {"DBT_RUNNER_UPSTREAM_STOP": ""}) for job in ("stop", "stop-env"))
    assert not any(is_own(envs[job] | {"DBT_RUNNER_BEFORE": ""}) for job in ("steps", "steps-env"))
    refreshing = {job for job, env in envs.items() if is_own(env | {"DBT_FULL_REFRESH": "true"})}
    assert refreshing == {"refresh"}
    variables = json.loads(envs["variable"]["DBT_RUNNER_DEPLOYED"])["variables"]
    assert (variables["DAY"], variables["KEY"]) == ("3", None)
    deferring = {job for job, env in envs.items() if is_own(env | {"DBT_DEFER": "true"})}
    assert deferring == {"defers", "defers-to-store"}


def test_the_variables_that_choose_the_tables_are_recorded(tofu):
    profiles = tofu.folder.parent / "profiles.yml"
    names = {"project": "PLACE", "dataset": "SCHEMA", "schema": "HIDDEN", "target": "DBT_TARGET", "threads": "THREADS"}
    profiles.write_text("".join(f"  {key}: \"{{{{ env_var('{name}') }}}}\"\n" for key, name in names.items()))
    try:
        given = BASE | {"env": {"SCHEMA": "dwh", "THREADS": 4}, "secrets": {"HIDDEN": "hidden"}}
        recorded = tofu.evaluate("jsondecode(local.deployed.daily).env", given)
    finally:
        profiles.unlink()
    own = {"DBT_BIGQUERY_PROJECT": "demo-project", "DBT_BIGQUERY_DATASET": "analytics", "SCHEMA": "dwh"}
    places = "PROFILE", "PROFILES_DIR", "PROJECT_DIR"
    profile = [f"DBT_{prefix}{name}" for prefix in ("", "ENGINE_") for name in places]
    assert recorded == own | dict.fromkeys([*profile, "PLACE"], "")


def test_a_target_from_a_secret_is_not_recorded(tofu):
    given = BASE | {"secrets": {"DBT_TARGET": "target"}}
    record, problems = tofu.evaluate("[jsondecode(local.deployed.daily), local.problems]", given)
    assert ("target" in record, record["vars"], problems) == (False, {}, [])


def test_every_variable_that_the_module_sets_is_read(plan):
    options = {option.variable: option for option in OPTIONS.values()}
    files = [path for path in (ROOT / "dbt_project").rglob("*") if path.suffix in (".yml", ".sql")]
    text = "".join(path.read_text() for path in [ROOT / "cloudrun/profiles.yml", *files] if path.is_file())
    read = set(options) | set(re.findall(r"""env_var\(\s*['"](\w+)""", text))
    given = {name for job in EVERYTHING["jobs"] for name in plan.env(job)}
    chained = {"DBT_RUNNER_BEFORE", "DBT_RUNNER_AFTER", "DBT_RUNNER_NEXT_TRIGGER"}  # in test_terraform_chains.py
    assert set(re.findall(r"\b(DBT_\w+) +=", (MODULE / "job_settings.tf").read_text())) <= given | chained
    assert given - read == {"DBT_ENV_SECRET_SALT", "DBT_RESOURCE_TYPES", "DBT_ENGINE_EVENT_TIME_START"}
    for job in EVERYTHING["jobs"]:
        for name, value in plan.env(job).items():
            if name in options and isinstance(value, str):
                options[name].parse(value)


def test_the_stand_in_image_cannot_succeed(plan):
    """It lacks the real image's entrypoint, which each job names."""
    entrypoint = json.loads(re.search(r"^ENTRYPOINT (.*)", (ROOT / "Dockerfile").read_text(), re.MULTILINE)[1])
    for job in EVERYTHING["jobs"]:
        (container,) = plan.task(job)["containers"]
        assert (container["command"], container["args"]) == (entrypoint, ["build"])


def test_the_build_finds_what_it_expects(plan):
    for key, job in plan.all("cloud_run_v2_job", "job").items():
        assert job["labels"] == {"dbt-runner": "dbt-runner"}
        assert plan.task(key)["service_account"] == "dbt-runner-run@demo-project.iam.gserviceaccount.com"
    words = shlex.split(plan.outputs["build_command"])
    assert words[:3] == ["gcloud", "builds", "submit"]
    flags = dict(zip(words[3::2], words[4::2], strict=True))
    substitutions = dict(pair.split("=") for pair in flags.pop("--substitutions").split(","))
    assert flags == {
        "--project": "demo-project",
        "--config": "cloudbuild.yaml",
        "--ignore-file": ".gcloudignore",
        "--service-account": "projects/demo-project/serviceAccounts/"
        "dbt-runner-build@demo-project.iam.gserviceaccount.com",
        "--gcs-source-staging-dir": "gs://demo-project-dbt-runner-builds/source",
    }
    assert substitutions == {
        "_NAME": "dbt-runner",
        "_REGION": "us-central1",
        "_DATASET": "analytics",
        "_LOCATION": "US",
        "_GIT_TOKEN_SECRET": "git-token",
    }
    assert set(substitutions) <= set(yaml.safe_load((ROOT / "cloudbuild.yaml").read_text())["substitutions"])


def test_apply_keeps_the_image_that_a_build_deployed(tofu, plan, tmp_path):
    job = copy.deepcopy(plan.all("cloud_run_v2_job", "job")["daily"])
    job |= {"id": "projects/demo-project/locations/us-central1/jobs/dbt-runner-daily", "client": "gcloud"}
    job["template"][0]["labels"] = {"client.knative.dev/nonce": "abc"}
    job["template"][0]["template"][0]["containers"][0]["image"] = "dbt@sha256:0123"
    state = state_with(tmp_path, ("google_cloud_run_v2_job", "job", "daily", job))

    edited = EVERYTHING | {"jobs": EVERYTHING["jobs"] | {"daily": {"retries": 5}}}
    after = tofu.plan(tofu.given(edited), "-refresh=false", state)
    assert (after.task("daily")["max_retries"], after.task("daily")["containers"][0]["image"]) == (5, "dbt@sha256:0123")
    kept = after.all("cloud_run_v2_job", "job")["daily"]
    assert (kept["client"], kept["template"][0]["labels"]) == ("gcloud", job["template"][0]["labels"])


def test_the_schedules(plan):
    schedules = plan.all("cloud_scheduler_job", "job")
    assert {key: (each["schedule"], each["time_zone"]) for key, each in schedules.items()} == {
        "hourly": ("0 * * * *", "Etc/UTC"),
        "daily": ("30 6 * * *", "Europe/Oslo"),
        "weekly": ("0 3 * * SUN", "Etc/UTC"),
        "polled": ("*/15 8-18 * * 1-5", "Etc/UTC"),
    }
    for key, schedule in schedules.items():
        (target,) = schedule["http_target"]
        assert (target["http_method"], target["uri"]) == ("POST", RUN_URL.format(key))
        assert target["oauth_token"][0]["service_account_email"].startswith("dbt-runner-invoke@")


def test_only_what_is_new_is_created_and_only_old_runs_expire(plan):
    assert set(plan.all("bigquery_dataset", "written")) == {"analytics"}
    buckets = plan.all("storage_bucket", "data")
    assert {name: bucket["lifecycle_rule"] for name, bucket in buckets.items()} == {"lake": [], "landing": []}
    (rule,) = plan.one("storage_bucket", "store")["lifecycle_rule"]
    assert rule["condition"][0]["age"] == 90
    assert rule["condition"][0]["matches_prefix"] == ["runs/", "history/", "requests/", "cache/", "waiting/"]
    for kept in (LEDGER, DOCUMENT, PAGE, DOCS_PAGE):
        assert not kept.startswith(tuple(rule["condition"][0]["matches_prefix"]))


def test_an_upload_starts_its_own_job(plan):
    events = plan.all("eventarc_trigger", "upload")
    assert set(events) == {"inbox", "landing"}
    assert events["landing"]["location"] == "us"
    assert {each["attribute"]: each["value"] for each in events["inbox"]["matching_criteria"]} == {
        "type": "google.cloud.storage.object.v1.finalized",
        "bucket": "inbox",
    }
    routes = plan.workflow_data("upload")

    def started(uri):
        return [route["url"] for route in routes if re.search(route["pattern"], uri)]

    assert started("gs://inbox/orders/2026/a") == [RUN_URL.format("orders")]
    assert started(ODD_TRIGGER) == [RUN_URL.format("odd")]
    assert started("gs://landing/orders/a") == started(ODD_TRIGGER + "x") == started("gs://lake/raw/_READY") == []


def test_overdue_counts_complete_builds_over_each_jobs_own_window(plan):
    metric = plan.one("logging_metric", "succeeded")
    assert metric["filter"].endswith('jsonPayload.event="run_finished" AND jsonPayload.outcome="succeeded"')
    watched = plan.workflow_data("overdue")
    hours = {job["name"].removeprefix("dbt-runner-"): job["seconds"] / 3600 for job in watched}
    assert hours == {"hourly": 3, "daily": 27, "weekly": 192, "orders": 48}
    for job in watched:
        assert f'"{job["name"]}"' in metric["filter"]
        assert f'/user/{metric["name"]}"' in job["filter"] and job["filter"].endswith(f'"{job["name"]}"')
    (condition,) = plan.one("monitoring_alert_policy", "overdue")["conditions"]
    assert condition["condition_matched_log"][0]["filter"].endswith(
        'workflow_id="dbt-runner-overdue" AND jsonPayload.event="overdue"'
    )


def test_failures_alert_without_the_runner(plan):
    failed = plan.one("monitoring_alert_policy", "failed")["conditions"][0]["condition_threshold"][0]["filter"]
    assert 'job/completed_execution_count" AND metric.labels.result="failed"' in failed
    assert set(re.findall(r'"dbt-runner-(\w+)"', failed)) == set(EVERYTHING["jobs"])
    errors = plan.one("monitoring_alert_policy", "not_started")["conditions"][0]["condition_matched_log"][0]["filter"]
    starters = {"-hourly", "-daily", "-weekly", "-polled", "_overdue", "-upload", "-overdue"}
    assert set(re.findall(r'"dbt-runner(.\w+)"', errors)) == starters


def test_bad_variables_are_refused(tofu):
    bad = {
        "project": "YOUR_PROJECT_ID",
        "region": "US",
        "name": "a-name-that-is-far-too-long",
        "jobs": ["daily"],
        "location": "us central",
        "existing_datasets": ["raw"],
        "source_datasets": ["a.b.c"],
        "external_files": ["gs://landing/*/*.csv"],
        "policy_taxonomies": ["pii"],
        "keep_runs_days": 1,
        "operators": ["allUsers"],
        "git_token_secret": "a,b",
        "alert_emails": ["nobody"],
        "alert_channels": ["slack"],
        "lakehouse_files": "gs://lake/raw/*.csv",
    }
    errors = "\n".join(tofu.errors(BASE | bad))
    assert [name for name in bad if not re.search(rf"(Set|of|and) {name} ", errors)] == []


def test_one_plan_names_every_bad_job_setting(tofu):
    cases = [
        ({"selct": "a"}, "selct is not a setting"),
        ({"select": " "}, "select must be"),
        ({"select": ["a", "b"]}, "select must be"),
        ({"select": "a", "selector": "b"}, "select and selector"),
        ({"vars": "day=1"}, "vars must be"),
        ({"vars": [1]}, "vars must be"),
        ({"full_refresh": "maybe"}, "full_refresh must be"),
        ({"upstream": "some"}, "upstream must be"),
        ({"upstream_stop": ["a"]}, "upstream_stop must be"),
        ({"secrets": {"DBT_DEFER": "a"}}, "DBT_DEFER is recorded"),
        ({"secrets": {"DBT_VARS": "a"}}, "DBT_VARS is set by this module"),
        ({"reuse": True}, "reuse must be"),
        ({"audit_columns": "a b"}, "audit_columns must be"),
        ({"audit_columns": ["a.b"]}, "audit_columns must be"),
        ({"reuse": "all", "env": {"DBT_RUNNER_REUSE": "none"}}, "DBT_RUNNER_REUSE is set by this module"),
        ({"trigger": "gs://own/t", "secrets": {"DBT_RESOURCE_TYPES": "a"}}, "DBT_RESOURCE_TYPES is recorded"),
        ({"trigger": "gs://landing/c.sqlite"}, "trigger names data"),
        ({"max_bytes_billed": "0GB"}, "max_bytes_billed must be"),
        ({"schedule": "0 6 * *"}, "schedule must be"),
        ({"schedule": "0 24 * * *"}, "schedule must be"),
        ({"time_zone": "+01:00"}, "time_zone must be"),
        ({"cpu": 3}, "cpu must be"),
        ({"memory": "1GB"}, "memory must be"),
        ({"memory": "8Gi"}, "memory must be"),
        ({"timeout": 600}, "timeout must be"),
        ({"timeout": "8d"}, "timeout must be"),
        ({"retries": 11}, "retries must be"),
        ({"overdue_after": "60d"}, "overdue_after must be"),
        ({"on_upload": True}, "on_upload needs a trigger"),
        ({"trigger": "landing/_READY"}, "trigger must be"),
        ({"trigger": "gs://landing//_READY"}, "trigger must be"),
        ({"trigger": "gs://landing/a.CSV"}, "trigger names data"),
        ({"trigger": "gs://landing/b.zip"}, "trigger names data"),
        ({"trigger": "gs://landing/${sys.now()}"}, "trigger has one of"),
        ({"trigger": f"gs://{STORE}/_READY"}, "trigger is in the store"),
        ({"trigger": "gs://inbox/ready/"}, "trigger overlaps jobs."),
        ({"trigger": "gs://inbox/**/_SUCCESS"}, "trigger overlaps jobs."),
        ({"trigger": "gs://exports/crm/deep/_READY"}, "trigger overlaps the external files gs://exports/crm/*"),
        ({"trigger": "gs://lake/raw/"}, "trigger overlaps the external files gs://lake/raw/*.csv"),
        ({"trigger": "gs://lake/_*/_READY"}, "trigger overlaps the Iceberg tables"),
        ({"env": ["A=b"]}, "env must map"),
        ({"env": {"DBT_RUNNER_TRIGGER": "gs://inbox/"}}, "DBT_RUNNER_TRIGGER is set by this module"),
        ({"env": {"DBT_ENV_SECRET_A": "hunter2"}}, "DBT_ENV_SECRET_A is a secret"),
        ({"trigger": "gs://own/go", "secrets": {"DBT_RUNNER_NODES": "a"}}, "DBT_RUNNER_NODES is recorded"),
        ({"secrets": {"A": "https://example.com/hunter2"}}, "the secret for A must be"),
    ]
    jobs = {f"j{index}": job for index, (job, _) in enumerate(cases)} | {"Bad_Name": {}}
    (error,) = tofu.errors(EVERYTHING | {"jobs": jobs, "existing_buckets": ["gs://inbox"]})
    expected = [f"jobs.j{index}: {start}" for index, (_, start) in enumerate(cases)]
    expected += ["jobs.Bad_Name: the name must be", "existing_buckets: gs://inbox is neither"]
    assert [start for start in expected if start not in error] == []
    assert len(error.splitlines()) == len(expected)
    assert "hunter2" not in error


def runner_matches(trigger, names):
    location = Location.parse(trigger)
    return {name for name in names if matches(location, str(Location(location.bucket, name)), None)}


def test_patterns_agree_with_the_runner(tofu):
    """The upload filter takes what the runner takes, and triggers that share a name are never let through."""
    pick = random.Random(1)
    drawn = ("".join(pick.choices(["a", "b", "/", "*", "**", "**/"], k=pick.randint(1, 5))) for _ in range(55))
    paths = sorted({path for path in drawn if "//" not in f"/{path}"} | {"", "a/", "a/*", "*/a/*", "*/b/*", "a/b"})
    jobs = {f"j{index}": {"trigger": f"gs://landing/{path}"} for index, path in enumerate(paths)}
    patterns, overlaps = tofu.evaluate("[local.patterns, local.overlaps]", BASE | {"jobs": jobs})

    names = ["".join(letters) for size in range(1, 8) for letters in itertools.product("ab/", repeat=size)]
    names = [name for name in names if "//" not in f"/{name}/"]
    served = {f"jobs.{key}.trigger": runner_matches(job["trigger"], names) for key, job in jobs.items()}
    for label, matched in served.items():
        assert {name for name in names if re.search(patterns[label]["regex"], f"gs://landing/{name}")} == matched
    for one, other in itertools.permutations(served, 2):
        assert other in overlaps[one] or not served[one] & served[other], (patterns[one], patterns[other])


def test_triggers_that_only_look_alike_are_accepted(tofu):
    paths = ["a/_READY", "a/_READY2", "a/*.done", "a/*.ok", "a/b/c/", "*/x/*.go", "*/y/*.go", "*", "z/**/_SUCCESS"]
    jobs = {f"j{index}": {"trigger": f"gs://landing/{path}"} for index, path in enumerate(paths)}
    assert tofu.evaluate("local.problems", BASE | {"jobs": jobs, "external_files": ["gs://landing/z/*.csv"]}) == []
