"""Finds the dbt project that `init` is for, the repository around it, and its profile's name."""

import os
import re
import subprocess
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import yaml
from jinja2 import StrictUndefined
from jinja2.sandbox import SandboxedEnvironment

from runner.outcome import Refused
from runner.phrases import some
from runner.project import fingerprint
from runner.settings.options import RawSettings

_PROJECT_FILE = "dbt_project.yml"
NOT_OWN_CODE = ("dbt_packages", "dbt_modules", "node_modules", "site-packages", "target")
# dbt's own, which allows tabs in more places than the one in Python.
_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)


@dataclass(frozen=True)
class Repository:
    root: Path
    # From the root, with forward slashes.
    project: str
    profile: str
    # dbt_project.yml, unrendered.
    config: Mapping[str, Any]

    @property
    def folder(self) -> Path:
        return self.root / self.project

    @cached_property
    def code(self) -> fingerprint.Code:
        """With the jobs' profile, once that is written."""
        return fingerprint.scan(self.folder, self.root / "cloudrun")


def find_repository(raw: RawSettings) -> Repository:
    project = _project(raw)
    root = _root(project)
    relative = project.relative_to(root).as_posix()
    if odd := re.search(r'["$\\\r\n]', relative):
        raise Refused(f"A Dockerfile cannot name the folder {relative!r}. Rename it without the {odd[0]!r}.")
    config = read_yaml(project / _PROJECT_FILE)
    return Repository(root, relative, _profile_name(config, project / _PROJECT_FILE), config)


def git_output(root: Path, *arguments: str) -> bytes:
    """Nothing, where there is no git or no repository."""
    try:
        return subprocess.run(["git", *arguments], cwd=root, capture_output=True).stdout
    except OSError:
        return b""


def with_defaults(text: str) -> str:
    """The text as a job reads it, which does not set a variable that has a default. If that takes more, as it is."""
    jinja = SandboxedEnvironment(undefined=StrictUndefined)
    jinja.filters |= dict.fromkeys(("as_text", "as_number", "as_bool", "as_native"), str)
    try:
        return jinja.from_string(text).render(env_var=lambda var, default: default).strip() or text
    except Exception:
        return text


def read_yaml(path: Path) -> dict[str, Any]:
    try:
        content = yaml.load(path.read_bytes(), _LOADER)
    except (ValueError, yaml.YAMLError) as error:
        # The error's whole text could quote a password.
        cause = getattr(error, "problem", None) or getattr(error, "reason", None) or "a value is out of range"
        cause = re.sub(r" '[^']{3,}'", "", cause)
        if mark := getattr(error, "problem_mark", None):
            line = path.read_bytes().splitlines()[mark.line : mark.line + 1]
            is_tab = any(re.match(rb" *\t", text) for text in line)
            cause = f"line {mark.line + 1} is indented with a tab" if is_tab else f"line {mark.line + 1}, {cause}"
        raise Refused(f"{path} is not valid YAML: {cause}. Mend it and run init again.") from None
    return content if isinstance(content, dict) else {}


def _project(raw: RawSettings) -> Path:
    chosen: Path | None = raw.get("project_dir")
    here = Path.cwd().resolve()
    for folder in [chosen] if chosen else [here, *here.parents]:
        if (folder / _PROJECT_FILE).is_file():
            return folder
    if chosen:
        raise Refused(f"{raw.label('project_dir')} has no {_PROJECT_FILE}. Give your dbt project's folder.")
    match projects_below(here):
        case [only]:
            return only
        case []:
            raise Refused(f"There is no {_PROJECT_FILE} in or below {here}. Run init in your dbt repository.")
        case several:
            names = sorted(folder.relative_to(here).as_posix() for folder in several)
            raise Refused(f"There are several dbt projects here: {some(names, 10)}. Name one with --project-dir.")


def projects_below(start: Path, nested: bool = False) -> list[Path]:
    found = []
    for parent, folders, files in os.walk(start):
        folders[:] = [name for name in folders if name[0] != "." and name not in NOT_OWN_CODE]
        if _PROJECT_FILE in files:
            found.append(Path(parent))
            if not nested:
                folders.clear()
    return found


def _root(project: Path) -> Path:
    """Git's top folder, where a repository trigger builds. Without git, the current one if it holds the project."""
    # All of the root is uploaded, so it is never the home folder, even one that is kept in git.
    home = Path.home().resolve()
    around = [folder for folder in (project, *project.parents) if not home.is_relative_to(folder)]
    here = Path.cwd().resolve()
    return next((folder for folder in around if (folder / ".git").exists()), here if here in around else project)


def _profile_name(config: dict[str, Any], path: Path) -> str:
    name = config.get("profile")
    if not isinstance(name, str) or not name.strip():
        raise Refused(f"{path} names no profile. Add a line such as: profile: 'my_project'")
    name = with_defaults(name)
    if re.search(r"\{[{%]", name):
        raise Refused(
            f"{path} computes its profile's name, {name!r}. Write the name itself, or give the variable a default: "
            "\"{{ env_var('NAME', 'my_project') }}\"."
        )
    return name
