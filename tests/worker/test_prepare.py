"""`prepare` fails only a project that no job could build, and the job needs none of its secrets."""

import json
import subprocess
import sys

import pytest

from runner.project.names import CACHE_FILE, PREPARED_FOLDER
from runner.state.parse_cache import PREPARED_FACTS
from tests.rig.processes import ROOT

NEEDS_A_BOOLEAN = "seeds: {+enabled: \"{{ env_var('WITH_SEEDS') | as_bool }}\"}\n"


def test_a_parse_that_needs_the_jobs_variables_is_left_to_it(job):
    files = {
        "models/a.sql": "select {{ lib.one() }} as x",
        "models/py.py": "def model(dbt, session):\n    return dbt.ref('a')",
        "models/draft.sql": "{% if %}",
        ".dbtignore": "draft.sql",
        "packages.yml": "packages: [{local: lib}]",
        "lib/dbt_project.yml": "name: lib",
        "lib/macros/one.sql": "{% macro one() %}1{% endmacro %}",
    }
    prepare = job.new_project(files, NEEDS_A_BOOLEAN).run("prepare")
    assert prepare.code == 0 and "Left the parse to the first run" in prepare.stdout, prepare.stderr
    assert json.loads((job.project / PREPARED_FOLDER / PREPARED_FACTS).read_text())["python_models"]
    image_check = [sys.executable, ROOT / "cloudrun/image/steps.py", "plan"]
    subprocess.run(image_check, env=job.environment(DBT_PROFILES_DIR=job.project), check=True)
    assert job.run(WITH_SEEDS="True", DBT_SELECT="a").expect("succeeded", 0).statuses == {"a": "success"}


@pytest.mark.parametrize("name", ["models/a.sql", "macros/m.sql"])
def test_a_syntax_error_fails_even_behind_a_stand_in(job, name):
    prepare = job.new_project({name: "{% macro m() %}{{ 1 + }}{% endmacro %}"}, NEEDS_A_BOOLEAN).run("prepare")
    assert prepare.code == 2 and f"{name} does not parse" in prepare.stderr


def test_a_fault_that_no_variable_could_mend_fails(job):
    job.new_project({"models/a.sql": "select * from {{ ref('gone') }}"})
    prepare = job.run("prepare", DBT_TARGET="cloud")
    assert prepare.code == 2 and "gone" in prepare.stderr


def test_a_profile_that_refuses_a_stand_in_is_left_to_the_job(job):
    profile = "tiny: {target: a, outputs: {a: {type: duckdb, keep_open: \"{{ env_var('OPEN') | as_bool }}\"}}}"
    prepare = job.new_project({"profiles.yml": profile}).run("prepare")
    assert prepare.code == 0 and "Left the parse to the first run" in prepare.stdout, prepare.stderr


@pytest.mark.parametrize(
    ("profile", "target", "adapter", "code"),
    [
        ("tiny", "{{ env_var('STAGE') }}", "duckdb", 0),
        ("tiny", "{{ var('stage', 'absent') }}", "duckdb", 0),
        ("tiny", "a", "{{ env_var('ADAPTER') }}", 0),
        ("{{ env_var('PROFILE') }}", "a", "duckdb", 0),
        ("tiny", "absent", "{{ env_var('ADAPTER') }}", 2),
    ],
)
def test_a_target_that_a_variable_chooses_is_left_to_the_job(job, profile, target, adapter, code):
    files = {
        "dbt_project.yml": {"name": "tiny", "profile": profile},
        "profiles.yml": {"tiny": {"target": target, "outputs": {"a": {"type": adapter}}}},
    }
    prepare = job.new_project({name: json.dumps(content) for name, content in files.items()}).run("prepare")
    assert (prepare.code, "Left the parse to the first run" in prepare.stdout) == (code, not code), prepare.stderr


def test_the_job_needs_no_secret_of_the_install_and_keeps_the_cache(job):
    job.new_project(
        {
            "models/a.sql": "select {{ lib.one() }} as x",
            "packages.yml": "packages: [{local: common}]",
            "common/dbt_project.yml": "name: common",
            "common/packages.yml": f"""packages:
              - git: "file://{job.project}/{{{{ env_var('DBT_ENV_SECRET_GIT_TOKEN') }}}}/lib"
                revision: v1""",
            "tok9876/lib/dbt_project.yml": "name: lib",
            "tok9876/lib/macros/one.sql": "{% macro one() %}1{% endmacro %}",
        },
        "packages-install-path: \"{{ env_var('PACKAGES', 'vendor') }}\"",
    )
    with (job.project / "profiles.yml").open("a") as profiles:
        profiles.write("    unused: {type: duckdb, path: \"{{ env_var('DBT_ENV_SECRET_UNUSED') }}\"}\n")
    for command in ("init -q", "add .", "-c user.name=t -c user.email=t@example.com commit -qm x", "tag v1"):
        subprocess.run(["git", *command.split()], cwd=job.project / "tok9876/lib", check=True)

    prepare = job.run("prepare", DBT_ENV_SECRET_GIT_TOKEN="tok9876")
    assert (job.project / PREPARED_FOLDER / CACHE_FILE).exists(), prepare.stdout + prepare.stderr
    assert {path.name for path in (job.project / "vendor/lib").iterdir()} == {"dbt_project.yml", "macros"}
    assert job.run().expect("succeeded", 0).events("parse")[0]["cache_used"]
