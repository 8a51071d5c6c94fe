"""Running OpenTofu offline, and reading its plan."""

import graphlib
import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import yaml

from tests.rig.processes import ROOT

MODULE = ROOT / "cloudrun/terraform"
_MOCKED_APPLY = """
mock_provider "time" {}
mock_provider "google" {
  mock_data "google_project" { defaults = { number = "123" } }
  mock_data "google_storage_bucket" { defaults = { location = "EU", project_number = BUCKET_OWNER } }
  mock_data "google_storage_project_service_account" { defaults = { member = "serviceAccount:storage@google.test" } }
  mock_resource "google_cloud_run_v2_job" { defaults = { create_time = "2026-01-01T00:00:00.123456Z" } }
  mock_resource "google_iam_workload_identity_pool" { defaults = { name = "POOL" } }
  mock_resource "google_iam_workload_identity_pool_provider" { defaults = { name = "POOL/providers/github" } }
  mock_resource "google_service_account" {
    defaults = { email = "mocked@demo-project.iam.gserviceaccount.com", member = "serviceAccount:mocked@google.test" }
  }
}
run "apply" {}
"""


def copy_module(folder):
    return shutil.copytree(MODULE, folder, ignore=shutil.ignore_patterns(".terraform*", "*.tfstate*", "*.tfvars"))


class Tofu:
    def __init__(self, folder):
        program = shutil.which("tofu")
        assert program, "Install opentofu, terraform-provider-google and terraform-provider-time from conda-forge."
        self.folder = folder
        # conda-forge files the providers under Terraform's registry, and OpenTofu looks under its own.
        self.plugins = folder / ".plugins"
        self.plugins.mkdir()
        installed = Path(program).resolve().parents[1] / "plugins" / "registry.terraform.io" / "hashicorp"
        for package in installed.glob("*/*/*"):
            link = self.plugins / "registry.opentofu.org" / "hashicorp" / package.relative_to(installed)
            link.parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(package)

    def run(self, *arguments, stdin=""):
        env = {name: value for name, value in os.environ.items() if not name.startswith(("TF_", "GOOGLE_"))}
        # The provider asks Google whose token this is. That meets a closed port, and the plan does without it.
        env |= {"GOOGLE_OAUTH_ACCESS_TOKEN": "dummy", "HTTPS_PROXY": "http://127.0.0.1:9", "NO_PROXY": ""}
        env |= {"no_proxy": "", "TF_CLI_CONFIG_FILE": os.devnull}
        return subprocess.run(
            ["tofu", *arguments], cwd=self.folder, env=env, input=stdin, capture_output=True, text=True
        )

    def output(self, *arguments, stdin=""):
        done = self.run(*arguments, stdin=stdin)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def init(self):
        self.output("init", "-backend=false", f"-plugin-dir={self.plugins}")
        return self

    def given(self, variables):
        (self.folder / "given.json").write_text(json.dumps(variables))
        return "-var-file=given.json"

    def plan(self, *arguments):
        self.output("plan", "-input=false", "-out=plan", *arguments)
        return Plan(json.loads(self.output("show", "-json", "plan")))

    def errors(self, variables):
        done = self.run("plan", "-input=false", "-json", self.given(variables))
        assert done.returncode == 1
        records = map(json.loads, done.stdout.splitlines())
        return [record["diagnostic"]["detail"] for record in records if record["type"] == "diagnostic"]

    def apply_on_mocks(self, variables, bucket_project_number=123):
        """The records of an apply in which Google's answers are made up, and nothing waits."""
        (self.folder / "apply.tftest.hcl").write_text(_MOCKED_APPLY.replace("BUCKET_OWNER", str(bucket_project_number)))
        done = self.run("test", "-json", "-verbose", self.given(variables))
        (self.folder / "apply.tftest.hcl").unlink()
        return [json.loads(line) for line in done.stdout.splitlines()]

    def comes_after(self, variables):
        """For each resource, all those that must be complete before it is made."""
        edges = re.findall(r'"\[root\] (\S+)[^"]*" -> "\[root\] ([^ "]+)', self.output("graph", self.given(variables)))
        needs = {}
        for name, needed in edges:
            needs.setdefault(name, set()).update({needed} - {name})
        earlier = {}
        for name in graphlib.TopologicalSorter(needs).static_order():
            earlier[name] = {each for needed in needs.get(name, ()) for each in (needed, *earlier[needed])}
        return earlier

    def evaluate(self, expression, variables):
        return json.loads(json.loads(self.output("console", self.given(variables), stdin=f"jsonencode({expression})")))


class Plan:
    def __init__(self, document):
        self.resources = [change for change in document["resource_changes"] if change["mode"] == "managed"]
        self.outputs = {name: output.get("value") for name, output in document["planned_values"]["outputs"].items()}
        self._code = {each["address"]: each for each in document["configuration"]["root_module"].get("resources", [])}

    def all(self, kind, name):
        found = [each for each in self.resources if (each["type"], each["name"]) == (f"google_{kind}", name)]
        return {each.get("index"): each["change"]["after"] for each in found}

    def one(self, kind, name):
        (found,) = self.all(kind, name).values()
        return found

    def task(self, job):
        return self.all("cloud_run_v2_job", "job")[job]["template"][0]["template"][0]

    def env(self, job):
        return {
            each["name"]: each["value"] or each["value_source"][0]["secret_key_ref"][0]
            for each in self.task(job)["containers"][0]["env"]
        }

    def workflow_data(self, name):
        source = yaml.safe_load(self.one("workflows_workflow", name)["source_contents"])
        (data,) = source["main"]["steps"][0]["prepare"]["assign"][0].values()
        return data

    def grants(self):
        """Every grant, as `member role target`. Google names its own accounts only at apply."""
        targets = {
            "google_project_iam_member": "project {project}",
            "google_storage_bucket_iam_member": "bucket {bucket}",
            "google_bigquery_dataset_access": "dataset {project}.{dataset_id}",
            "google_bigquery_connection_iam_member": "connection {connection_id}",
            "google_cloud_run_v2_job_iam_member": "job {name}",
            "google_artifact_registry_repository_iam_member": "repository {repository}",
            "google_service_account_iam_member": "account {service_account_id}",
            "google_data_catalog_taxonomy_iam_member": "taxonomy {taxonomy}",
            "google_secret_manager_secret_iam_member": "secret {project}/{secret_id}",
        }
        found = []
        for resource in self.resources:
            if re.search("_iam_(member|binding|policy)$|_access$", resource["type"]):
                values = resource["change"]["after"]
                member = values.get("member") or values.get("user_by_email") or resource["name"]
                member = resource["index"].replace(" ", "_") if member == "shared" else member
                member = member.removeprefix("serviceAccount:").removeprefix("dbt-runner-").partition("@")[0]
                target = targets[resource["type"]].format(**values)
                found.append(f"{member} {self._role(resource)} {target}")
        return sorted(found)

    def _role(self, grant):
        """A custom role has no name until the apply, so its permissions stand for it."""
        if role := grant["change"]["after"].get("role"):
            return role.removeprefix("roles/")
        kind, name = self._code[f"{grant['type']}.{grant['name']}"]["expressions"]["role"]["references"][-1].split(".")
        return ",".join(sorted(self.one(kind.removeprefix("google_"), name)["permissions"]))
