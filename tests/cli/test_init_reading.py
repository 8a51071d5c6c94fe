"""What `init` takes from the project and its profile. tests/slow/test_terraform.py plans the result."""

import os
import re

import pytest
import yaml

from runner.outcome import Refused
from tests.rig.repository import PROJECT, REAL_PROJECT, snapshot, write
from tests.worker.tables import APPEND, models, ref

TFVARS = "cloudrun/terraform/terraform.tfvars"
PLUGIN = """
from dbt.plugins.manager import dbt_hook, dbtPlugin
from dbt.plugins.manifest import ModelNodeArgs, PluginNodes

class Other(dbtPlugin):
    @dbt_hook
    def get_nodes(self):
        nodes = PluginNodes()
        for name, schema in (("accounts", "core"), ("unused", "unread")):
            nodes.add_model(ModelNodeArgs(name, "core", name, schema, database="other", access="public"))
        return nodes

plugins = [Other]
"""


def settings(repo):
    return [re.sub(" +", " ", line.strip()) for line in (repo / TFVARS).read_text().splitlines()]


def profile(repo):
    return yaml.safe_load((repo / "cloudrun/profiles.yml").read_bytes())["warehouse"]


def test_a_real_project_fills_in_the_variables_once_it_parses(repo, run, monkeypatch):
    monkeypatch.setenv("OWN_SCHEMA", "alice")
    write(repo, REAL_PROJECT | {"packages.yml": "packages: [{local: not_installed}]"})
    assert re.search(r"(?s)dbt could not parse.*dbt deps", run())
    assert 'AREA = "SET_ME"' in settings(repo) and "source_datasets = []" in settings(repo)
    write(repo, {TFVARS: (repo / TFVARS).read_text().replace("# alert_emails", "alert_emails")})
    assert "terraform apply" not in (again := run().replace(" -chdir=cloudrun/terraform", "")) and "not parse" in again
    (repo / "packages.yml").unlink()
    before = set(snapshot(repo))

    output = run()

    assert set(snapshot(repo)) == before
    assert "marks SET_ME: AREA, DBT_ENV_SECRET_SALT, days." in output
    written = '"warehouse_core", "warehouse_dbt_test__audit", "warehouse_marts"'
    expected = [
        *('project = "acme-prod"', 'region = "europe-west1"', 'dataset = "warehouse"', 'location = "EU"'),
        f"extra_datasets = [{written}]",
        f'existing_datasets = ["warehouse", {written}]',
        'source_datasets = ["finance.books", "raw"]',
        'alert_emails = ["you@example.com"]',
        'external_files = ["gs://drop/$${x}/*.csv"]',
        'policy_taxonomies = ["projects/acme-prod/locations/eu/taxonomies/12"]',
        '# These depend on a variable, shown as ?. Add them above: ["acme-prod.shops_?"]',
    ]
    assert [line for line in expected if line not in settings(repo)] == []
    assert [line for line in settings(repo) if re.match("select|schedule|exclude|upstream", line)] == [
        *('select = "tag:15min"', 'upstream_stop = "tag:hourly"', 'schedule = "*/15 * * * *"'),
        *('select = "tag:hourly"', 'schedule = "0 * * * *"'),
        *('selector = "run_nightly"', 'schedule = "15 2 * * *"'),
    ]

    write(repo, {TFVARS: "mine"})
    run()
    assert settings(repo) == ["mine"]


@pytest.mark.thorough
def test_init_does_without_the_jobs_values_and_says_what_they_may_change(repo, run):
    newer = "{% if is_incremental() %} and id > (select max(id) from {{ this }}) "
    newer += "and id < {{ var('start') + 9 }} {% endif %}"
    bodies = models(
        kept=APPEND + "select id from src where id >= {{ var('start') }} " + newer,
        live="{{ config(tags='hourly') }} select id from " + ref("kept"),
        export="{{ config(enabled=env_var('STAGE') == 'prod') }} select 1 as id",
        either="{{ config(materialized='incremental' if env_var('STAGE') == 'prod' else 'table') }} select 1 as id",
    )
    bodies |= models(landed="select {{ since() }} from {{ source('s', 't') }}")
    bodies["models/landed.yml"] = """sources: [{name: s, schema: "{{ var('raw') }}", tables: [{name: t}]}]"""
    bodies["macros/since.sql"] = "{% macro since() %}{{ var('day') }}{% endmacro %}"
    bodies["macros/unused.sql"] = "{% macro unused() %}{{ var('x') }}{% endmacro %}"
    write(repo, bodies)
    output = " ".join(run().split())
    assert {*re.findall(r"(\w+) += \"SET_ME", (repo / TFVARS).read_text())} & {"raw", "day", "x"} == {"raw", "day"}
    assert "enable them: export." in output and "makes it append: either." in output
    assert [line for line in settings(repo) if line.startswith("upstream_stop") and "kept" in line] == []


def test_the_profile_keeps_the_settings_and_no_credentials(repo, run):
    write(repo.parent / "home/.dbt", {"profiles.yml": REAL_PROJECT["profiles.yml"]})

    output = run()

    target = profile(repo)["outputs"]["cloudrun"]
    carried = {"priority": "batch", "job_execution_timeout_seconds": 900, "job_retries": 3, "method": "oauth"}
    assert target.items() >= (carried | {"maximum_bytes_billed": 10**9}).items()
    assert "or 12)" in target["threads"] and "leaves out execution_project" in output
    assert not [name for name, content in snapshot(repo).items() if b"hunter2" in content]


@pytest.mark.parametrize(
    ("macro", "targets", "flags", "name", "dataset"),
    [
        ("target.name != 'dev'", ["dev", "bq_live"], {}, "bq_live", "in_bq_live"),
        ("target.name == 'blue'", ["dev", "blue"], {"target": "blue"}, "blue", "in_blue"),
        ("target.name in ('ci', 'production')", ["dev"], {}, "production", "analytics"),
        ("generate_schema_name_for_env(a, b)", [], {}, "prod", "analytics"),
        ("target.name == 'dev'", ["dev"], {}, "cloudrun", "analytics"),
        ("target.type", ["dev", "prod"], {}, "cloudrun", "in_prod"),
    ],
)
def test_the_jobs_take_the_production_target_and_never_a_developers(repo, run, macro, targets, flags, name, dataset):
    outputs = {target: {"type": "bigquery", "dataset": f"in_{target}"} for target in targets}
    write(repo, {"macros/a.sql": f"{{{{ {macro} }}}}", "profiles.yml": yaml.dump({"warehouse": {"outputs": outputs}})})

    assert "gave no location" in run(**flags)

    assert [profile(repo)["target"]] == list(profile(repo)["outputs"]) == [name]
    assert f'dataset = "{dataset}"' in settings(repo)


@pytest.mark.parametrize("files", [{"packages.yml": "packages: []"}, {"selectors.yml": "selectors: [] # target.name"}])
def test_the_target_keeps_its_name_for_a_package_or_selector_that_may_test_it(repo, run, files):
    outputs = {name: {"type": "bigquery", "dataset": "analytics"} for name in ("ci_prod", "prod")}
    write(repo, files | {"profiles.yml": yaml.dump({"warehouse": {"outputs": outputs}})})
    run()
    assert profile(repo)["target"] == "prod"


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("warehouse:\n\ttarget: prod\n  password: hunter2", "not valid YAML: line 2 is indented with a tab"),
        ("warehouse:\n  password: *hunter2", "not valid YAML: line 2, found undefined alias"),
        ("warehouse:\n  password: !hunter2 x", "not valid YAML: line 2, could not determine"),
        ("warehouse: hunter2 # café".encode("cp1252"), "not valid YAML: .*UTF-8"),
        ("warehouse:\noutputs:\n  prod: {password: hunter2}", "has no `outputs`"),
    ],
)
def test_a_broken_profile_stops_init_and_is_not_quoted(repo, run, content, cause):
    write(repo.parent / "home/.dbt", {"profiles.yml": content})

    with pytest.raises(Refused, match=rf"\.dbt/profiles.yml .*{cause}") as refusal:
        run()

    assert "hunter2" not in str(refusal.value) and list(snapshot(repo)) == ["dbt_project.yml"]


@pytest.mark.parametrize(
    ("lines", "location"),
    [
        ("type:\tbigquery\t\n      location: EU", "EU"),
        ("type: bigquery\n      location: EU\n    unfinished:", "EU"),
        ("""type: "{{ env_var('T', 'bigquery') }}"\n      location: "{{ env_var('L', 'EU') | lower }}\"""", "EU"),
        ("""type: bigquery\n      location: "{{ env_var('L') }}\"""", "SET_ME"),
    ],
)
def test_the_location_is_read_as_dbt_reads_it_and_never_guessed_in_silence(repo, run, lines, location):
    others = "    pre_prod: {type: bigquery, location: US}\n"
    content = f"\ufeffwarehouse:\n  outputs:\n{others}    prod:\n      {lines}\n".replace("\n", "\r\n")
    write(repo, {"profiles.yml": content, "dbt_project.yml": PROJECT.replace("\n", "\t\n")})

    assert "gave no location" not in run()
    assert f'location = "{location}"' in settings(repo)


@pytest.mark.thorough
def test_stateful_selectors_and_another_projects_models_leave_the_survey_whole(repo, run, monkeypatch):
    write(repo.parent / "plugins", {"dbt_other_project.py": PLUGIN})
    monkeypatch.setenv("PYTHONPATH", str(repo.parent / "plugins"), prepend=os.pathsep)
    selectors = "[{name: hourly, definition: 'source_status:fresher+'}, {name: daily, definition: 'state:modified'}]"
    write(
        repo, {"selectors.yml": f"selectors: {selectors}", "models/s.yml": "sources: [{name: raw, tables: [name: t]}]"}
    )
    write(repo, {"models/a.sql": "select 1 from {{ source('raw', 't') }}, {{ ref('core', 'accounts') }}"})

    assert "cannot plan daily" in run()

    found = [line for line in settings(repo) if re.match("select|exclude|(source|extra)_datasets", line)]
    assert found == ['source_datasets = ["other.core", "raw"]', 'selector = "hourly"']


@pytest.mark.thorough
def test_the_jobs_that_init_writes_build_every_model(job, run, monkeypatch):
    tags = {"fast": "schedule=hourly", "mart": "cadence:daily", "spaced": "Daily run", "digest": "daily_digest"}
    files = {f"models/{name}.sql": f"{{{{ config(tags='{tag}') }}}} select 1 as n" for name, tag in tags.items()}
    files["models/fast.sql"] += " from {{ ref('mart') }}"
    monkeypatch.chdir(job.new_project(files).project)
    monkeypatch.setenv("HOME", str(job.folder))

    output = run()

    assert "No schedule reaches 1 table (digest)" in output
    assert 'upstream_stop = "tag:Daily?run tag:cadence:daily"' in settings(job.project)
    selections = re.findall(r'(?m)^(select|exclude) = "(.*)"', "\n".join(settings(job.project)))
    built = [set(job.run("build", f"--{flag}={text}").expect("succeeded", 0).statuses) for flag, text in selections]
    assert built == [{"fast", "mart"}, {"mart", "spaced"}, {"digest"}]
