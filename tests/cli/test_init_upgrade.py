"""`init --upgrade`, on files that the released version's own init wrote."""

import shutil
import subprocess
import sys
import zipfile

import pytest

from runner.cli.init import command
from runner.outcome import Failed, Refused
from tests.rig.processes import ROOT, clean_environment
from tests.rig.repository import PROJECT, snapshot, uploaded, write

TFVARS = "cloudrun/terraform/terraform.tfvars"


@pytest.fixture(scope="module")
def released_init(tmp_path_factory):
    """The archive that an upgrade merges from is the released code itself, so it can be run."""
    source = tmp_path_factory.mktemp("released")
    zipfile.ZipFile(ROOT / "cloudrun/init-base-0.1.zip").extractall(source)
    env = clean_environment() | {"PYTHONPATH": str(source)}
    return lambda: subprocess.run([sys.executable, "-m", "runner", "init"], env=env, check=True, capture_output=True)


def edit(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new, 1))


def test_untouched_files_become_what_a_new_init_writes(repo, run, released_init, monkeypatch):
    released_init()
    own = {TFVARS: b"mine", "cloudrun/terraform/terraform.tfstate": b"{}", "cloudrun/terraform/backend.tf": b"mine"}
    write(repo, own)
    before = snapshot(repo)
    assert "run: dbt-runner init --upgrade" in run() and snapshot(repo) == before

    run(upgrade=True)

    write(repo.parent / "new", {"dbt_project.yml": PROJECT})
    monkeypatch.chdir(repo.parent / "new")
    run()
    assert snapshot(repo) == snapshot(repo.parent / "new") | own
    assert not (repo / "cloudrun/runner/commands").exists()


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


def test_a_later_upgrade_merges_from_the_last_one(repo, run, monkeypatch):
    write(repo, {"profiles.yml": "warehouse: {outputs: {prod: {type: bigquery, priority: batch}}}"})
    run()
    later = command.current_template()
    later["cloudrun/profiles.yml"] = later["cloudrun/profiles.yml"].replace(b"oauth", b"later")
    monkeypatch.setattr(command, "current_template", lambda: later)

    run(upgrade=True)

    profile = (repo / "cloudrun/profiles.yml").read_text()
    assert "method: later" in profile and 'priority: "batch"' in profile
    assert "already" in run(upgrade=True)


@pytest.mark.parametrize("stray", [None, "../outside", "cloudrun/../../outside"])
def test_a_damaged_record_changes_nothing(repo, run, stray):
    with pytest.raises(Refused, match="no files of an earlier init"):
        run(upgrade=True)
    run()
    if stray:
        with zipfile.ZipFile(repo / "cloudrun/init-base.zip", "a") as record:
            record.writestr(stray, "")
    else:
        write(repo, {"cloudrun/init-base.zip": "text"})

    with pytest.raises(Refused, match="is damaged"):
        run(upgrade=True)


def test_an_upgrade_adds_the_checks_of_pull_requests_once(repo, run, released_init):
    released_init()
    checks = [repo / ".github/workflows/dbt-pull-request.yml", repo / "cloudrun/ci/cloud-build.yaml"]
    run(upgrade=True)
    for path in checks:
        path.unlink()

    assert "already" in run(upgrade=True)
    assert not any(path.exists() for path in checks)
