"""The README and the pages of Start, followed as they are written."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.rig.processes import ROOT, clean_environment
from tests.slow.tofu import Tofu, copy_module
from tests.slow.tools import commit_all, tool


def blocks(text, language="sh"):
    return re.findall(rf"(?ms)^```{language}\n(.*?)^```", text)


@pytest.fixture
def checkout(tmp_path):
    """The working tree with its uncommitted changes, and no environment."""
    folder = tmp_path / "checkout"
    names = tool("git", "-C", ROOT, "ls-files", "-z", "--cached", "--others", "--exclude-standard")
    for name in filter(lambda name: (ROOT / name).is_file(), names.split("\0")):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, folder / name)
    yield commit_all(folder)
    shutil.rmtree(folder)


@pytest.fixture
def shell(tmp_path):
    """Runs a script as a user who has uv, and whose tools go to a folder of their own."""
    tools, scripts = tmp_path / "tools", tmp_path / "bin"
    scripts.mkdir()
    own_scripts = Path(sys.executable).parent
    (scripts / "uv").symlink_to(own_scripts / "uv")
    # Otherwise the dbt-runner under development could stand in for one that was not installed.
    path = [folder for folder in os.get_exec_path() if Path(folder) != own_scripts]
    env = clean_environment() | {
        "PATH": os.pathsep.join([str(scripts), *path]),
        "PYTHONPATH": "",
        "UV_TOOL_DIR": str(tools),
        "UV_TOOL_BIN_DIR": str(scripts),
    }

    def run(script, folder, **more):
        command = ["bash", "-euo", "pipefail", "-c", script]
        done = subprocess.run(command, cwd=folder, env=env | more, capture_output=True, text=True, timeout=900)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    yield run
    shutil.rmtree(tools, ignore_errors=True)


def test_the_readme(checkout, shell):
    install_and_build, demo_and_test = blocks((checkout / "README.md").read_text())

    built = shell(install_and_build, checkout)
    assert "Running with dbt=1.12." in built and "succeeded: Built" in built

    # The whole suite has its own place in CI.
    shown = shell(demo_and_test, checkout, TESTS="tests/docs")
    assert "is gone" in shown and re.search(r"\d+ passed", shown)


def test_the_first_build(checkout, shell, job):
    example, own = (checkout / "docs/first-build.md").read_text().split("## Build your own project")

    output = shell("".join(blocks(example)), checkout)

    summaries = [line for line in output.splitlines() if line.startswith("succeeded")]
    promised = [block.strip() for block in blocks(example, "text")]
    assert [line[: len(start)] for line, start in zip(summaries, promised, strict=True)] == promised
    assert "vehicle_imports_by_make" in (checkout / "dbt_project/run.html").read_text()

    job.new_project({"models/raw.sql": "select 7 as id", "models/orders.sql": "select * from {{ ref('raw') }}"})
    output = shell("".join(blocks(own)), job.project, DBT_DUCKDB_PATH=str(job.database))
    assert "succeeded: Built 2 nodes." in output


def test_the_first_deployment_plans(tmp_path):
    page = (ROOT / "docs/deploy.md").read_text()
    module = copy_module(tmp_path / "module")
    (module / "terraform.tfvars").write_text(*blocks(page, "hcl"))

    plan = Tofu(module).init().plan()

    assert set(re.findall(r"jobs execute (\S+)", page)) == set(plan.outputs["jobs"].values())
    assert set(re.findall(r"output -raw (\w+)", page)) <= set(plan.outputs)
