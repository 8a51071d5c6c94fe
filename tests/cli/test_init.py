"""`dbt-runner init`. tests/slow/test_install.py runs it from the wheel, and builds and runs the result."""

import importlib.metadata
import re
import runpy
import zipfile
from pathlib import Path

import jinja2
import pytest
import yaml

from runner import __version__
from runner.outcome import Refused
from runner.settings.options import OPTIONS, dbt_spellings
from tests.rig.processes import ROOT
from tests.rig.repository import PROJECT, git, snapshot, uploaded, write


def arguments(dockerfile):
    return set(re.findall(r"^ARG ((?:PROJECT_DIR|RUNNER_SOURCE)=.*)", dockerfile.read_text(), re.MULTILINE))


def test_the_command_writes_this_repositorys_own_files(job):
    job.write({"dbt_project.yml": PROJECT})

    done = job.run("init", "--project-dir", "project", DBT_PROJECT_DIR=None)

    assert (done.code, done.stderr) == (0, "")
    written = {name: content for name, content in snapshot(job.folder).items() if not name.startswith("output-")}
    adapted = {"Dockerfile", "cloudrun/profiles.yml", "cloudrun/terraform/terraform.tfvars", "project/dbt_project.yml"}
    adapted |= {name for name in written if name.startswith(("cloudrun/init-base/", "cloudrun/runner/"))}
    moved = {".github/workflows/dbt-pull-request.yml": "cloudrun/ci/github.yml"}
    for name in set(written) - adapted:
        assert written[name] == (ROOT / moved.get(name, name)).read_bytes(), name
    tracked = git(ROOT, "ls-files", "cloudrun/image", "cloudrun/terraform")
    needed = {name for name in tracked if not re.search(r"/tests/|/\.|\.md$", name)}
    assert needed <= set(written) and len(written.keys() - {"project/dbt_project.yml"}) <= 60
    assert [name for name in written if re.search(r"/tests/|__pycache__|\.terraform|tfstate", name)] == []
    assert arguments(job.folder / "Dockerfile") == {"PROJECT_DIR=project", "RUNNER_SOURCE=cloudrun/runner"}


def test_the_wheel_has_all_of_the_runner_and_the_image_unpacks_it(repo, run):
    run()
    folder = repo / "cloudrun/runner"
    (wheel,) = folder.iterdir()
    distribution = next(importlib.metadata.distributions(path=[str(wheel)]))
    assert (distribution.name, distribution.version) == ("dbt-job-runner", __version__)
    assert {str(path) for path in distribution.files} == set(zipfile.ZipFile(wheel).namelist())
    unpack = runpy.run_path(ROOT / "cloudrun/image/steps.py")["unpack_wheel"]
    write(folder, {"left_by_an_upgrade.py": "", "older.whl": ""})
    with pytest.raises(SystemExit, match="several wheels"):
        unpack(folder)
    (folder / "older.whl").unlink()

    unpack(folder)

    assert snapshot(folder) == {name: code for name, code in snapshot(ROOT / "runner").items() if ".pyc" not in name}


@pytest.mark.parametrize(
    ("system", "env", "command"),
    [("Linux", {}, "eval"), ("Windows", {}, "Invoke-Expression"), ("Windows", {"MSYSTEM": "MINGW64"}, "eval")],
)
def test_the_next_steps_are_for_the_users_own_shell(repo, run, monkeypatch, system, env, command):
    monkeypatch.setattr("platform.system", lambda: system)
    for name, value in env.items():
        monkeypatch.setenv(name, value)

    assert re.findall(r'(\S+) "\$\(terraform -chdir=cloudrun/terraform output -raw build_command\)"', run()) == [
        command
    ]


@pytest.mark.parametrize("start", [".", "data/my shop", "data/my shop/models"])
def test_the_files_go_to_the_top_of_the_git_repository(repo, run, monkeypatch, start):
    (repo / "dbt_project.yml").unlink()
    others = ["data/my shop/dbt_packages/a", ".venv/a", "py/lib/site-packages/dbt/include"]
    write(repo, {f"{folder}/dbt_project.yml": PROJECT for folder in ["data/my shop", *others]})
    write(repo, {"data/my shop/models/.keep": "", ".git": "gitdir: elsewhere"})
    monkeypatch.chdir(start)

    run()

    assert 'PROJECT_DIR="data/my shop"' in arguments(repo / "Dockerfile")


def test_a_home_folder_in_git_is_not_the_repository(repo, run, monkeypatch):
    (repo.parent / ".git").mkdir()
    monkeypatch.setattr(Path, "home", lambda: repo.parent)

    run()

    assert "PROJECT_DIR=." in arguments(repo / "Dockerfile")


@pytest.mark.parametrize(
    ("content", "name"),
    [
        (b"\xef\xbb\xbfprofile: 'warehouse'  # ours\r\nname: shop\r\n", "warehouse"),
        ('profile: "entrepôt: #1"'.encode("utf-16"), "entrepôt: #1"),
        ("profile: 'on'", "on"),
        ("profile: '007'", "007"),
        ("""profile: "{{ env_var('PROFILE', 'shop') }}_bq" """, "shop_bq"),
    ],
)
def test_the_profile_gets_the_projects_name_for_it(repo, run, content, name):
    write(repo, {"dbt_project.yml": content})

    run()

    ours = yaml.safe_load((ROOT / "cloudrun/profiles.yml").read_bytes())["example"]
    assert yaml.safe_load((repo / "cloudrun/profiles.yml").read_bytes()) == {name: ours}


@pytest.mark.parametrize(
    ("files", "flags", "message"),
    [
        ({}, {}, "no dbt_project.yml in or below"),
        ({"a/dbt_project.yml": PROJECT, "b/dbt_project.yml": PROJECT}, {}, "a, b. Name one with --project-dir"),
        ({"a/dbt_project.yml": PROJECT}, {"project_dir": "."}, "--project-dir='.' has no dbt_project.yml"),
        ({"a$b/dbt_project.yml": PROJECT}, {}, "Rename it"),
        ({"dbt_project.yml": "name: shop"}, {}, "names no profile"),
        ({"dbt_project.yml": "name: [shop"}, {}, "not valid YAML"),
        ({"dbt_project.yml": """profile: "{{ env_var('P') }}" """}, {}, "give the variable a default"),
        ({"dbt_project.yml": PROJECT}, {"profiles_dir": "."}, "has no profiles.yml with the profile 'warehouse'"),
        ({"dbt_project.yml": PROJECT}, {"target": "prod"}, "has no BigQuery target 'prod'"),
        ({"dbt_project.yml": PROJECT, "cloudrun/Dockerfile": "FROM a"}, {}, "own files: cloudrun/Dockerfile. Move"),
        ({"dbt_project.yml": PROJECT, "cloudrun/terraform/jobs.tf": ""}, {}, "own files: cloudrun/terraform/jobs.tf"),
        ({"dbt_project.yml": PROJECT, "cloudrun/.gitignore": "notes"}, {}, "\n*.tfstate\n"),
    ],
)
def test_a_refusal_writes_nothing(repo, run, files, flags, message):
    (repo / "dbt_project.yml").unlink()
    write(repo, files)
    before = snapshot(repo)

    with pytest.raises(Refused, match=re.escape(message)):
        run(**flags)

    assert snapshot(repo) == before


def test_the_runners_own_repository_is_refused(repo, run, monkeypatch):
    monkeypatch.setattr("runner.cli.init.template.template_folder", lambda: repo)

    with pytest.raises(Refused, match="dbt-runner's own repository"):
        run()


def test_a_file_in_the_way_is_named(repo, run):
    write(repo, {"cloudrun": ""})

    with pytest.raises(Refused, match=r"Cannot use .*cloudrun"):
        run()


def test_a_second_run_changes_nothing_even_after_a_checkout_on_windows(repo, run):
    run()
    texts = {name: content for name, content in snapshot(repo).items() if not name.endswith(".whl")}
    write(repo, {name: content.replace(b"\n", b"\r\n") for name, content in texts.items()})
    before = snapshot(repo)

    output = run() + run(upgrade=True)

    assert snapshot(repo) == before
    assert not re.search("wrote|Warning|upgrade", output) and "already" in output


@pytest.mark.parametrize("theirs", ["Dockerfile", "web/Dockerfile.dev", "package.json", ".gcloudignore"])
def test_where_something_else_is_built_only_the_workflow_is_written_outside_cloudrun(repo, run, theirs):
    write(repo, {theirs: ""})
    before = snapshot(repo)

    run()

    ours = ("cloudrun/", ".github/workflows/dbt-pull-request.yml")
    assert {name: content for name, content in snapshot(repo).items() if not name.startswith(ours)} == before
    assert "PROJECT_DIR=." in arguments(repo / "cloudrun/Dockerfile")
    config = yaml.safe_load((repo / "cloudrun/cloudbuild.yaml").read_bytes())
    assert config["substitutions"]["_DOCKERFILE"] == "cloudrun/Dockerfile"
    for name in ("Dockerfile.dockerignore", ".gcloudignore"):
        assert (repo / "cloudrun" / name).read_bytes() == (ROOT / ".gcloudignore").read_bytes()
    assert "wrote" not in run()


def test_what_the_repository_keeps_out_stays_out_unless_dbt_needs_it(repo, run):
    (repo / "dbt_project.yml").unlink()
    write(repo, {"cloudrun/terraform/terraform.tfvars": "# With this here, init does not parse."})
    needed = ["data/dbt_project.yml", "data/docs/a.sql", "data/tests/b.sql", "cloudrun/profiles.yml"]
    private = ["vault/token.txt", "web/config/master.txt", "web/package.json"]
    write(repo, dict.fromkeys([*needed[:2], *private], "") | {needed[0]: PROJECT + "model-paths: [docs]"})
    write(repo, {".dockerignore": "data\n./vault/\n**/tests\n!**/*.json\n", ".gcloudignore": "master.txt\n*.yml\ndocs"})

    run()

    assert uploaded(repo / "cloudrun/.gcloudignore", needed + private) == set(needed)


@pytest.mark.parametrize(
    ("required", "version"),
    [("'>=1.0.0'", "1.12"), ("['>=1.8.0', '<1.12.0']", "1.11"), ("'>=1.10.0, <1.11.0'", "1.10"), ("1.5.0", "1.12")],
)
def test_the_image_gets_a_dbt_that_the_project_allows(repo, run, required, version):
    write(repo, {"dbt_project.yml": f"{PROJECT}require-dbt-version: {required}"})

    run()

    assert f"ARG DBT_VERSION={version}\n" in (repo / "Dockerfile").read_text()


def test_git_takes_all_that_a_build_needs_and_no_state(repo, run):
    git(repo, "init", "--quiet")
    write(
        repo,
        {
            ".gitignore": "logs/\nstate\n*.txt\n*.whl\nprofiles.yml\n.env\n",
            "profiles.yml": "password",
            ".env": "password",
        },
    )

    output = run()

    needed = set(snapshot(repo)) - {"profiles.yml", ".env"}
    state = ["terraform.tfstate", "terraform.tfstate.backup", ".terraform/providers/google"]
    write(repo / "cloudrun/terraform", dict.fromkeys(state, ""))
    write(repo, {"cloudrun/runner/__pycache__/a.pyc": ""})
    assert set(git(repo, "ls-files", "--others", "--exclude-standard")) == needed
    assert "would go into the upload and the image: profiles.yml. " in output


def test_the_profile_drops_stray_space():
    env = {"PROJECT": " demo\r", "DATASET": "sales \n", "LOCATION": "\r", "THREADS": " "}
    jinja = jinja2.Environment()
    jinja.filters["as_number"] = int
    template = jinja.from_string((ROOT / "cloudrun/profiles.yml").read_text())

    text = template.render(env_var=lambda name, _=None: env[name.removeprefix("DBT_BIGQUERY_")])

    output = yaml.safe_load(text)["example"]["outputs"]["cloudrun"]
    assert [output[name.lower()] for name in env] == ["demo", "sales", "US", "8"]


@pytest.mark.parametrize("name", ["cloudbuild.yaml", "cloudrun/job.yaml", "docs/gcloud.md"])
def test_every_variable_in_a_deploy_file_is_read(name):
    read = {option.variable for option in OPTIONS.values()} | {
        *dbt_spellings("DBT_PROFILE"),
        *dbt_spellings("DBT_PROFILES_DIR"),
        *dbt_spellings("DBT_PROJECT_DIR"),
    }
    read |= set(re.findall(r"env_var\('(\w+)'", (ROOT / "cloudrun/profiles.yml").read_text()))

    named = set(re.findall(r"\bDBT_[A-Z_]+", (ROOT / name).read_text()))

    assert named and named <= read
