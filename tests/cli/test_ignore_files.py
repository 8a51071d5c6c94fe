"""What .dockerignore and .gcloudignore let through. tests/slow/test_context.py asks the real tools too."""

import runpy
import shutil

from tests.rig.processes import ROOT
from tests.rig.repository import PROJECT, snapshot, uploaded, write

KEPT_OUT = [
    f"{folder}{name}"
    for folder in ("", "dbt_project/", "dbt_project/models/logs/", "a/b/c/")
    for name in (
        "key.json",
        "service-account.json",
        "my-project-0123456789ab.json",
        "key.json.bak",
        "key.p12",
        "key.pem",
        "private.key",
        ".env",
        ".env.production",
        "production.env",
        ".ssh/id_ecdsa",
        ".dbt/profiles.yml",
        ".config/gcloud/credentials.db",
        ".git/config",
        ".venv/bin/dbt",
        ".venv-1.12/bin/dbt",
        "venv/Scripts/activate.bat",
        "py311/pyvenv.cfg",
        "py311/lib/python3.11/site-packages/dbt/models/logs/a.sql",
        "py311/Lib/site-packages/yaml/__init__.py",
        ".dbt-runner/lock",
        ".dbt-runner-prepared/partial_parse.msgpack",
        ".dbt-runner-prepared/.gitignore",
        ".dbt-runner-ci/pull-requests/7/lock",
        "own-store/.dbt-runner-mutex",
        "own-store/docs/index.html",
        "own-store/cache/0123.gz",
        "cloudrun/init-base/hashes.txt",
        "report.html",
        "overview.html",
        "dbt_packages/utils/dbt_project.yml",
        "example.duckdb",
        "example.duckdb.wal",
        "terraform.tfstate",
        "terraform.tfstate.backup",
        "terraform.tfvars",
        ".terraform/providers/google",
    )
] + [
    f"{folder}{name}"
    for folder in ("", "dbt_project/", "a/b/c/")
    for name in ("target/partial_parse.msgpack", "logs/dbt.log.1", "env/bin/dbt", "dbt-env/bin/dbt")
]

LET_THROUGH = [
    "Dockerfile",
    "cloudrun/profiles.yml",
    "cloudrun/image/common.txt",
    "runner/logs/text.py",
    "runner/reporting/head.html",
    "runner/reporting/report_page.html",
    "cloudrun/runner/dbt_job_runner-1.0-py3-none-any.whl",
    *(
        f"{folder}{name}"
        for folder in ("", "dbt_project/")
        for name in (
            "dbt_project.yml",
            "package-lock.yml",
            "own-store/.dbt-runner-folder",
            "models/keys.sql",
            "models/logs/requests.sql",
            "models/retail/target/stores.sql",
            "models/prod_env/orders.sql",
            "macros/target/name.sql",
            "seeds/logs/levels.csv",
            "snapshots/target/history.yml",
            "tests/logs/no_gaps.sql",
        )
    ),
]


def let_through(names):
    return uploaded(ROOT / ".gcloudignore", names)


def test_the_two_files_are_the_same():
    assert (ROOT / ".dockerignore").read_bytes() == (ROOT / ".gcloudignore").read_bytes()


def test_every_pattern_applies_at_any_depth():
    """Docker anchors a pattern at the root unless it starts with `**/`."""
    lines = (ROOT / ".dockerignore").read_text().splitlines()
    assert [line for line in lines if line and not line.startswith(("#", "**/", "!**/"))] == []


def test_secrets_and_local_state_stay_out_and_models_go_in():
    assert let_through(KEPT_OUT + LET_THROUGH) == set(LET_THROUGH)


def test_all_of_the_runner_goes_in():
    paths = [path for path in (ROOT / "runner").rglob("*") if path.is_file() and path.suffix != ".pyc"]
    names = [path.relative_to(ROOT).as_posix() for path in paths]
    assert let_through(names) == set(names)


def test_nothing_that_the_runner_writes_stays_in_the_image_under_any_name(job, tmp_path):
    own = {"models/a.sql": "select 1 as id", "mixed/notes.md": "# Ours", "mixed/.gitignore": "*.json"}
    project = job.new_project(own).project
    (project / "empty").mkdir()
    before = {path.relative_to(project) for path in project.rglob("*")}
    job.run("build", "--after", "docs generate", DBT_RUNNER_STORE=project / "state").expect("succeeded", 0)
    # A refused check is recorded too, in a folder that was there before.
    stores = {"DBT_RUNNER_PRODUCTION_STORE": project / "state", "DBT_RUNNER_STORE": project / "mixed"}
    job.run("ci", "--pr", "7", "--summary", str(project / "out/check.md"), DBT_VARS="[", **stores).expect("refused", 2)
    written = snapshot(project)
    assert {"out/check.md", "state/overview.html", "mixed/pull-requests/7/overview.html"} <= written.keys()

    # Docker copies every folder that no pattern names, even if none of its files goes in.
    image = shutil.copytree(project, tmp_path / "app", copy_function=lambda source, target: None)
    write(image, {name: written[name] for name in let_through(written)})
    runpy.run_path(ROOT / "cloudrun/image/steps.py")["remove_own_output"](image)

    assert {path.relative_to(image) for path in image.rglob("*")} == before


def test_a_logs_folder_goes_in_under_any_source_path(repo, run):
    (repo / "dbt_project.yml").write_text(PROJECT + "\nmodel-paths: [transform]\n")
    run()
    names = ["transform/logs/views.sql", "transform/prod.env", "logs/views.sql"]
    assert uploaded(repo / ".gcloudignore", names) == {names[0]}
