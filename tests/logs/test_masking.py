"""Secrets in keys and in names, and secrets so short that they occur in our own words."""

import base64
import hashlib
import json

import msgspec
import pytest

from runner.logs.masking import Mask
from runner.project.plan import Plan, PlannedNode
from runner.project.pull_request import Findings, RowChanges, TableChanges
from tests.rig.server import Recorder


def mask_of(*secrets):
    mask = Mask()
    mask.add_named({f"DBT_ENV_SECRET_{number}": secret for number, secret in enumerate(secrets)})
    return mask


def test_keys_that_mask_alike_keep_their_values_and_what_refers_to_them():
    document = {
        "columns": {"id_north": 1, "id_south": 2, "id_*****": 3},
        "nodes": {"model.p.north": [], "model.p.south": ["model.p.north"], "model.p.all": ["model.p.south"]},
    }
    mask = mask_of("north", "south")
    assert mask.keys(document["columns"]) == {"id_******": 1, "id_*****#2": 2, "id_*****": 3}
    stored = mask.in_json(json.dumps(document).encode())
    nodes = json.loads(stored)["nodes"]
    north, south, _ = nodes
    assert (nodes[south], nodes["model.p.all"], b"north" in stored, b"south" in stored) == (
        [north],
        [south],
        False,
        False,
    )
    assert json.loads(mask.restore_json(stored)) == document
    assert Mask().restore_json(stored) == stored


def test_a_short_secret_leaves_dbts_times_and_checksums_whole():
    own = {"started_at": "2026-01-02T03:04:05.443000Z", "checksum": "443" + "a" * 61}
    stored = json.loads(mask_of("443").in_json(json.dumps(own | {"meta": {"started_at": "port 443"}}).encode()))
    assert ("443" in stored.pop("meta")["started_at"], stored) == (False, own)


def test_an_artifact_is_the_same_whatever_the_secret_was():
    def stored(secret):
        mask = mask_of(secret)
        mask.add([unnamed := f"https://{secret[::-1]}"])
        return mask.in_json(json.dumps({f"of_{secret}": [secret.upper(), unnamed]}).encode())

    assert stored("password1") == stored("another-one")


def test_a_secret_that_is_a_common_word_leaves_the_store_fit_to_defer_to(job):
    job.new_project({"models/of_dbt.sql": "select 1 as id", "models/b.sql": "select * from {{ ref('of_dbt') }}"})
    job.run(DBT_ENV_SECRET_USER="dbt").expect("succeeded", 0)
    (manifest,) = job.store.glob("runs/*/manifest.json")
    # A mask in each of dbt's own macros would show what the secret is.
    assert b"macro.*****" not in manifest.read_bytes()
    state = ("--defer", "--state", str(job.store))
    own = {"DBT_RUNNER_STORE": "none"}
    run = job.run("build", "--select", "state:modified", *state, DBT_ENV_SECRET_USER="ann", **own)
    assert run.expect("succeeded", 0).statuses == {}
    job.run("build", "--select", "b", *state, DBT_ENV_SECRET_USER="ann", **own).expect("succeeded", 0)


@pytest.mark.parametrize("secret", ["3", "status", "e", "test", "reason", "key", "success"])
def test_a_short_secret_leaves_our_own_structure_alone(secret):
    mask, node = mask_of(secret), f"test.p.x{secret}"
    plan = Plan([PlannedNode(node, "test")], left_out=[{"unique_id": node, "reason": f"x{secret}"}])
    assert msgspec.convert(msgspec.to_builtins(mask(plan)), Plan) == Plan(
        [PlannedNode("test.p.x*****", "test")], left_out=[{"unique_id": "test.p.x*****", "reason": "x*****"}]
    )
    table = TableChanges(rows=RowChanges(["id"], 3, 3, 3, 3))
    assert mask(Findings(tables={node: table})) == Findings(tables={"test.p.x*****": table})
    own = {"status": "success", "counts": {"success": 3}, "started_at": "2033-03-03", "run_id": "test-3"}
    assert mask(own | {"audit_candidates": {secret: 3}}) == own | {"audit_candidates": {"*****": 3}}


def test_the_plan_is_masked_for_people_and_exact_for_programs(job):
    job.new_project({"models/of_tiny.sql": "select 1 as id"}).env["DBT_SELECT"] = "package:tiny"
    text, as_json = (job.run("plan", *args, DBT_ENV_SECRET_USER="tiny").stdout for args in ([], ["--json"]))
    assert "of_*****" in text and "of_tiny" not in text
    plan = json.loads(as_json)
    assert (plan["nodes"][0]["unique_id"], plan["selection"]["select"]) == ("model.tiny.of_tiny", ["package:tiny"])


@pytest.mark.parametrize("command", ["prepare", "init", "status", "history", "report", "doctor"])
def test_no_command_prints_a_secret_in_a_path(job, command):
    secret = "zqtenant55"
    project = job.new_project({"macros/a.sql": ""}).project.rename(job.folder / secret)
    (project / ".git").mkdir()
    # Only the flag leads to this file.
    (project / ".env").write_text(f"DBT_ENV_SECRET_TENANT={secret}")
    run = job.run(command, "--project-dir", str(project), DBT_PROJECT_DIR=None, DBT_RUNNER_STORE=project / "state")
    assert "/*****" in run.stdout + run.stderr and secret not in run.stdout + run.stderr


def test_a_secret_in_a_column_a_node_or_a_trigger_is_nowhere_in_the_store_the_log_or_an_alert(job):
    secret, folder = "zqtenant55", job.trigger.parent
    column = "id_{{ var('tenant') }}"
    job.new_project(
        {
            f"models/of_{secret}.sql": f"select 1 as {column}",
            f"tests/has_{secret}.sql": f"select {column} from {{{{ ref('of_{secret}') }}}}",
        }
    )
    (folder / f"{secret}.done").write_text(f"for {secret}")
    with Recorder() as webhook:
        job.env |= {"DBT_ENV_SECRET_TENANT": secret, "DBT_VARS": f"tenant: {secret}", "DBT_RUNNER_WEBHOOK": webhook.url}
        job.env["DBT_RUNNER_TRIGGER"] = folder / f"{secret}*.done"
        run = job.run("build", "--before", "docs generate").expect("failed", 1)
        (alert,) = (request.body.decode() for request in webhook.requests)
    assert run.finished["failed"] == ["test.tiny.has_*****"]
    shown = [job.run(*command).stdout for command in (["status"], ["history", "--json"])]
    assert "*****.done" in shown[0]
    texts = [run.stdout, run.stderr, alert, *shown, *map(str, job.store.rglob("*")), *job.stored_texts()]
    assert [text[max(text.find(secret) - 80, 0) :][:160] for text in texts if secret in text] == []
    (status,) = job.store.glob("runs/*/status.json")
    model = json.loads(status.read_bytes())["nodes"]["model.tiny.of_*****"]
    assert model["id_sha256"] == hashlib.sha256(f"model.tiny.of_{secret}".encode()).hexdigest()
    (copies,) = job.store.glob("runs/*/triggers/*.json")
    (copy,) = json.loads(copies.read_bytes())["triggers"]
    assert (copy["uri"], base64.b64decode(copy["content"])) == (f"{folder}/*****.done", b"for *****")


@pytest.mark.thorough
def test_a_store_whose_schema_is_a_secret_is_not_taken_for_the_deferring_runs_own(job):
    job.new_project({"models/a.sql": "select 1 as id"})
    profiles = (job.project / "profiles.yml").read_text()
    schema = "threads: 2, schema: \"{{ env_var('DBT_ENV_SECRET_SCHEMA') }}\"}"
    job.write({"profiles.yml": profiles.replace("threads: 2}", schema)})
    job.run(DBT_ENV_SECRET_SCHEMA="production").expect("succeeded", 0)
    run = job.run("build", "--defer", "--state", str(job.store), DBT_ENV_SECRET_SCHEMA="a_sandbox")
    assert "a secret is masked in the name" in run.expect("refused", 2).finished["message"]
