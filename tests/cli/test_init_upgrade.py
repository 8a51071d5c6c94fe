"""`init --upgrade`, on files that each release's own init wrote."""

import shutil
import subprocess
import sys
from functools import cache

import pytest

from runner.cli.init import template
from runner.outcome import Failed, Refused
from tests.rig.processes import ROOT, clean_environment
from tests.rig.repository import PROJECT, git, snapshot, uploaded, write

TFVARS = "cloudrun/terraform/terraform.tfvars"
RELEASES = {"0.1": "14152be0801565d8aa565c2b1a84327388911286", "0.2": "e6d246a133436fcaf4d64a2f73984b2261cf43af"}


@pytest.fixture(scope="module")
def released_init(tmp_path_factory):
    """Runs a release from this repository's history."""

    @cache
    def source(version):
        folder = tmp_path_factory.mktemp("released")
        git(ROOT, "archive", f"--output={folder}.zip", RELEASES[version])
        shutil.unpack_archive(f"{folder}.zip", folder)
        return folder

    def init(version="0.1"):
        env = clean_environment() | {"PYTHONPATH": str(source(version))}
        subprocess.run([sys.executable, "-m", "runner", "init"], env=env, check=True, capture_output=True)

    return init


def commit(repo):
    for arguments in ("init -q", "add .", "-c user.name=t -c user.email=t@example.com commit -qm x"):
        git(repo, *arguments.split())


def edit(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new, 1))


@pytest.mark.parametrize("version", RELEASES)
def test_untouched_files_become_what_a_new_init_writes(repo, run, released_init, monkeypatch, version):
    released_init(version)
    own = {TFVARS: b"mine", "cloudrun/terraform/terraform.tfstate": b"{}", "cloudrun/terraform/backend.tf": b"mine"}
    write(repo, own)
    before = snapshot(repo)
    assert "run: dbt-runner init --upgrade" in run() and snapshot(repo) == before

    run(upgrade=True)

    write(repo.parent / "new", {"dbt_project.yml": PROJECT})
    monkeypatch.chdir(repo.parent / "new")
    run()
    assert snapshot(repo) == snapshot(repo.parent / "new") | own
    assert [path.suffix for path in (repo / "cloudrun/runner").iterdir()] == [".whl"]


@pytest.mark.parametrize("version", RELEASES)
def test_edits_to_the_build_the_profile_and_terraform_are_kept(repo, run, released_init, version):
    released_init(version)
    commit(repo)
    edited = ["Dockerfile", ".dockerignore", "cloudrun/profiles.yml", "cloudrun/terraform/job_settings.tf"]
    for name in edited:
        write(
            repo, {name: (repo / name).read_text().replace("\n\n", "\n\n# mine\n", 1).replace("oauth", "oauth  # mine")}
        )

    run(upgrade=True)

    assert [name for name in edited if "# mine\n" not in (repo / name).read_text()] == []
    assert "upstream_stop" in (repo / edited[-1]).read_text()
    assert [name for name in snapshot(repo) if name.endswith((".py", ".zip"))] == ["cloudrun/image/steps.py"]


def test_an_edit_is_kept_and_a_conflict_is_shown(repo, run, released_init, capsys):
    released_init()
    edit(repo / "Dockerfile", "python:3.11-slim", "python:3.12-slim")
    edit(repo / "cloudrun/job.yaml", '"3600"', '"9000"')
    edit(repo / "cloudrun/runner/job.py", "import", "import  ")
    write(repo, {"Dockerfile": (repo / "Dockerfile").read_bytes().replace(b"\n", b"\r\n")})

    with pytest.raises(Failed, match=r"in cloudrun/job.yaml\. .* no longer has cloudrun/runner/job.py, which you"):
        run(upgrade=True)

    dockerfile = (repo / "Dockerfile").read_bytes()
    assert b"python:3.12-slim\r\n" in dockerfile and b"ARG DBT_VERSION=1.12\r\n" in dockerfile
    conflict = (repo / "cloudrun/job.yaml").read_text().partition("<<<<<<< yours\n")[2].partition(">>>>>>> dbt-r")[0]
    yours, ours = conflict.split("=======\n")
    assert '"9000"' in yours and '"7200"' in ours
    assert (repo / "cloudrun/runner/job.py").exists()
    assert "merged   Dockerfile\n" in capsys.readouterr().out
    with pytest.raises(Failed, match=r"in cloudrun/job.yaml\."):
        run(upgrade=True)


def test_in_a_monorepo_the_image_gets_ignore_files_of_its_own(repo, run, released_init):
    write(repo, {"Dockerfile": "FROM scratch"})
    released_init()
    edit(repo / ".gcloudignore", "# To let", "!state/manifest.json\nnotes\n# To let")
    shutil.rmtree(repo / "cloudrun/terraform")
    theirs = {name: (repo / name).read_bytes() for name in ("Dockerfile", ".dockerignore", ".gcloudignore")}

    run(upgrade=True)

    assert snapshot(repo).items() >= theirs.items() and not (repo / "cloudrun/terraform").exists()
    assert "_DOCKERFILE: cloudrun/Dockerfile" in (repo / "cloudbuild.yaml").read_text()
    names = ["state/manifest.json", "key.json", "a/notes"]
    assert uploaded(repo / "cloudrun/Dockerfile.dockerignore", names) == {"state/manifest.json"}


def release_later(monkeypatch, name, old, new):
    later = {name.replace("-py3", ".post1-py3"): content for name, content in template.current_template().items()}
    assert old in later[name]
    later[name] = later[name].replace(old, new, 1)
    monkeypatch.setattr(template, "current_template", lambda: later)


def test_a_later_upgrade_merges_from_the_last_one(repo, run, monkeypatch):
    write(repo, {"profiles.yml": "warehouse: {outputs: {prod: {type: bigquery, priority: batch}}}"})
    run()
    release_later(monkeypatch, "cloudrun/profiles.yml", b"oauth", b"later")

    run(upgrade=True)

    profile = (repo / "cloudrun/profiles.yml").read_text()
    assert "method: later" in profile and 'priority: "batch"' in profile
    assert [".post1-" in path.name for path in (repo / "cloudrun/runner").iterdir()] == [True]
    assert "already" in run(upgrade=True)


def test_an_edited_file_whose_original_is_lost_shows_both_versions(repo, run, monkeypatch):
    run()
    name = "cloudrun/terraform/jobs.tf"
    write(repo, {name: (repo / name).read_text() + "# mine\n"})
    assert "already" in run(upgrade=True)
    release_later(monkeypatch, name, b"resource ", b"# later\nresource ")

    with pytest.raises(Failed, match=f"conflict with this version in {name}"):
        run(upgrade=True)

    assert {"# mine", "# later"} <= set((repo / name).read_text().splitlines())


def test_a_damaged_wheel_is_replaced(repo, run):
    run()
    before = snapshot(repo)
    next(repo.glob("cloudrun/runner/*.whl")).write_bytes(b"PK\r\n")

    run(upgrade=True)

    assert snapshot(repo) == before


@pytest.mark.parametrize(
    "line", ["<<<<<<< HEAD", "=======", "0 ../outside", "0 cloudrun/../../outside", "0 Dockerfile"]
)
def test_a_damaged_record_changes_nothing(repo, run, line):
    with pytest.raises(Refused, match="no files of an earlier init"):
        run(upgrade=True)
    run()
    with (repo / "cloudrun/init-base/hashes.txt").open("a") as hashes:
        print(line, file=hashes)
    before = snapshot(repo)

    with pytest.raises(Refused, match="init-base is damaged"):
        run(upgrade=True)

    assert snapshot(repo) == before


def test_a_damaged_record_of_0_2_changes_nothing(repo, run):
    write(repo, {"cloudrun/init-base.zip": "text"})

    with pytest.raises(Refused, match=r"init-base\.zip is damaged"):
        run(upgrade=True)


def test_an_upgrade_adds_the_checks_of_pull_requests_once(repo, run, released_init):
    released_init()
    checks = [repo / ".github/workflows/dbt-pull-request.yml", repo / "cloudrun/ci/cloud-build.yaml"]
    run(upgrade=True)
    for path in checks:
        path.unlink()

    assert "already" in run(upgrade=True)
    assert not any(path.exists() for path in checks)
