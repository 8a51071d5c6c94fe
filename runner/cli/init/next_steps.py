"""The commands that `init` leaves for the user."""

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
    def lines(enter: str, terraform: str, evaluate: str) -> str:
        commands = [enter, "gcloud auth login --update-adc", f"{terraform} {terraform_init}", f"{terraform} apply"]
        commands.append(f'{evaluate} "$({terraform} output -raw build_command)"')
        return "".join(f"     {command}\n" for command in commands)

    terraform, quoted_root = f"terraform -chdir={TERRAFORM}", str(root).replace("'", "''")
    bash = lines(f"cd {shlex.quote(str(root))}", terraform, "eval")
    powershell = lines(f"Set-Location -LiteralPath '{quoted_root}'", terraform, "Invoke-Expression")
    return f"\n   bash:\n{bash}\n   PowerShell:\n{powershell}"
