"""Running the programs that the slow suites need. A missing one is an error, never a skip."""

import subprocess
import sys
from pathlib import Path

from runner import settings
from runner.execution import Execution
from runner.settings.options import RawSettings
from tests.rig.processes import ROOT


def tool(*command: str | Path) -> str:
    done = subprocess.run(command, capture_output=True, text=True, stdin=subprocess.DEVNULL)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def stand_in(name: str, folder: Path) -> Path:
    """A command in `folder`/bin that runs the module of that name in this package."""
    path = folder / "bin" / name
    path.parent.mkdir(exist_ok=True)
    path.write_text(f'#!/bin/sh\nPYTHONPATH="{ROOT}" exec "{sys.executable}" -P -m tests.slow.{name} "$@"\n')
    path.chmod(0o755)
    return path


def commit_all(folder: Path) -> Path:
    """Make the folder a git repository with one commit, tagged `v1`."""
    git = ["git", "-C", str(folder), "-c", "user.name=Test", "-c", "user.email=test@example.com"]
    for arguments in ("init", "add .", "commit --no-gpg-sign -m Start", "tag --no-sign v1"):
        tool(*git, *arguments.split())
    return folder


def settings_of(env: dict[str, str]) -> settings.Settings:
    """What the runner makes of a job's variables on Cloud Run."""
    env = env | {"DBT_PROJECT_DIR": str(ROOT / "dbt_project"), "CLOUD_RUN_JOB": "job", "CLOUD_RUN_EXECUTION": "once"}
    return settings.load(RawSettings({}, env), Execution.from_environment(env))
