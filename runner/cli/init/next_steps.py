"""The commands that `init` leaves for the user."""

import os
import platform
import shlex
from pathlib import Path

from runner.cli.init.layout import TERRAFORM, TFVARS


def after_init(root: Path) -> str:
    return f"""
Next:

1. Check {TFVARS}: the project, which datasets exist already, and the jobs.
2. Sign in, create the jobs, and build their image. tofu works in place of terraform.
{_commands(root, "init")}
3. Commit the new files. Git ignores Terraform's state, so keep that safe, or give the module a backend.
4. To check pull requests, set pull_requests in {TFVARS}, apply, and run the output github_commands."""


def after_upgrade(root: Path) -> str:
    return f"""
Next:

1. Follow the upgrade steps in dbt-runner's CHANGELOG.md, and review the changes with git diff.
2. Update the jobs, and then their image. tofu works in place of terraform.
{_commands(root, "init -upgrade")}
3. Commit the changes."""


def _commands(root: Path, terraform_init: str) -> str:
    terraform = f"terraform -chdir={TERRAFORM}"
    enter, evaluate = f"cd {shlex.quote(str(root))}", "eval"
    # Git Bash sets MSYSTEM.
    if platform.system() == "Windows" and "MSYSTEM" not in os.environ:
        quoted = str(root).replace("'", "''")
        enter, evaluate = f"Set-Location -LiteralPath '{quoted}'  # in PowerShell", "Invoke-Expression"
    commands = [enter, "gcloud auth login --update-adc", f"{terraform} {terraform_init}", f"{terraform} apply"]
    commands.append(f'{evaluate} "$({terraform} output -raw build_command)"')
    return "\n" + "".join(f"     {command}\n" for command in commands)
