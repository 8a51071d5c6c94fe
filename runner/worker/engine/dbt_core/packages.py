"""Lets an install do without the job's variables, and the job without the install's."""

import shutil
from pathlib import Path
from typing import Any

from dbt.config.renderer import DbtProjectYamlRenderer, PackageRenderer
from dbt_common.exceptions import DbtBaseException

from runner.worker.engine.dbt_core.patches import patch

_INSTALL_SETTINGS = ("name", "version", "config-version", "require-dbt-version", "packages-install-path", "flags")


def adapt_packages(installing: bool) -> None:
    if installing:
        _read_only_install_settings()
        _forget_clone_addresses()
    else:
        _leave_addresses_unrendered()


def _read_only_install_settings() -> None:
    render = DbtProjectYamlRenderer.render_project

    def render_needed(renderer: Any, project: dict[str, Any], project_root: str) -> Any:
        return render(renderer, {key: project[key] for key in _INSTALL_SETTINGS if key in project}, project_root)

    patch(DbtProjectYamlRenderer, "render_project", render_needed)


def _forget_clone_addresses() -> None:
    from dbt.task.deps import DepsTask

    install = DepsTask.run

    def install_and_forget(task: Any) -> None:
        install(task)
        for package in Path(task.project.project_root, task.project.packages_install_path).glob("*"):
            # A clone remembers its address, and with it any token. A link is the user's own folder.
            if not package.is_symlink():
                shutil.rmtree(package / ".git", ignore_errors=True)

    patch(DepsTask, "run", install_and_forget)


def _leave_addresses_unrendered() -> None:
    """dbt renders every package's packages.yml at every start, but only an install needs the tokens in them."""
    render = PackageRenderer.render_value

    def render_if_possible(renderer: Any, value: object, keypath: object = None) -> Any:
        try:
            return render(renderer, value, keypath)
        except DbtBaseException as error:
            if "Env var required but not provided" not in str(error):
                raise
            return value

    patch(PackageRenderer, "render_value", render_if_possible)
