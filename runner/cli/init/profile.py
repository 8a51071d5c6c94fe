"""What the jobs' profile takes over from the one that the user has."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeGuard

from runner.cli.init.repository import Repository, read_yaml, with_defaults
from runner.cli.init.template import yaml_word
from runner.outcome import Refused
from runner.project.fingerprint import source_files
from runner.project.names import SECRET_PREFIX
from runner.settings.options import RawSettings

OWN_TARGET = "cloudrun"
UNSET = "SET_ME"
# None of these is a secret, or names an identity or a project to bill.
_CARRIED = (
    *("priority", "maximum_bytes_billed", "scopes", "reservation"),
    *("job_creation_timeout_seconds", "job_execution_timeout_seconds", "timeout_seconds"),
    *("job_retries", "job_retry_deadline_seconds", "retries"),
    *("submission_method", "gcs_bucket", "compute_region"),
    *("dataproc_region", "dataproc_cluster_name", "dataproc_batch"),
)
# These would need grants that the deployment does not make.
_LEFT_OUT = ("execution_project", "quota_project", "impersonate_service_account")
_PRODUCTION = re.compile(r"(?i)(?!.*(pre|non)[-_]pr)(.*[-_])?(prod|production|prd|live)([-_].*)?")
_TESTS_THE_NAME = re.compile(r"""target\s*(\.\s*name\b|(\[|\.get\()\s*['"]name)|generate_schema_name_for_env""")
_COMPARED_WITH = re.compile(r"target\.name[^%}\n]*")


@dataclass(frozen=True)
class Profile:
    # Where it was read, to tell the user.
    origin: str | None = None
    target: str = OWN_TARGET
    settings: Mapping[str, Any] = field(default_factory=dict)
    left_out: tuple[str, ...] = ()
    # The adapters of a profile that has no BigQuery target.
    other_types: tuple[str, ...] = ()
    threads: str | None = None
    location: str | None = None
    # Only a production target gives these two: the jobs must not build in somebody's own dataset.
    project: str | None = None
    dataset: str | None = None

    @property
    def connection(self) -> tuple[str, str]:
        return self.project or "YOUR_PROJECT_ID", self.dataset or "analytics"

    def apply_to(self, template: bytes) -> bytes:
        text = template.decode().replace(f" {OWN_TARGET}", f" {yaml_word(self.target)}")
        if self.threads and self.threads.isdecimal():
            text = re.sub(r"(?<=trim or )\d+", self.threads, text)
        lines = [f"      {name}: {json.dumps(value, default=str)}\n" for name, value in self.settings.items()]
        return "".join([text, *lines]).encode()


def read_profile(raw: RawSettings, repository: Repository) -> Profile:
    path, found = _find(raw, repository)
    outputs = {str(name): each for name, each in found["outputs"].items() if _is_bigquery(each)}
    default = with_defaults(str(found.get("target")))
    named = raw.flags.get("target")
    if named and named not in outputs:
        raise Refused(f"The profile {repository.profile!r} has no BigQuery target {named!r}. Check --profiles-dir.")
    # Beside `prod`, a longer name such as `prod_ci` is for something else.
    alike = filter(_PRODUCTION.fullmatch, outputs)
    production = named or min(alike, key=lambda name: (not name.isalpha(), name != default), default=None)
    target = _target_name(repository, production)
    chosen = production or (default if default in outputs else next(iter(outputs), None))
    if not chosen:
        types = {str(each["type"]) for each in found["outputs"].values() if isinstance(each, dict) and "type" in each}
        return Profile(target=target, other_types=tuple(sorted(types)))
    output = outputs[chosen]

    def literal(*names: str) -> str | None:
        texts = (with_defaults(str(output[name])) for name in names if output.get(name))
        return next((text for text in texts if "{" not in text), None)

    return Profile(
        origin=f"the target {chosen!r} in {path}",
        target=target,
        settings={name: output[name] for name in _CARRIED if name in output and SECRET_PREFIX not in str(output[name])},
        left_out=tuple(name for name in _LEFT_OUT if output.get(name)),
        threads=literal("threads"),
        location=literal("location") or (UNSET if output.get("location") else None),
        project=production and literal("project", "database"),
        dataset=production and literal("dataset", "schema"),
    )


def _find(raw: RawSettings, repository: Repository) -> tuple[Path | None, dict[str, Any]]:
    """The project's profile, after the file that has it."""
    chosen: Path | None = raw.get("profiles_dir")
    for folder in [chosen] if chosen else [Path.cwd(), repository.folder, Path.home() / ".dbt"]:
        path = folder / "profiles.yml"
        profiles = read_yaml(path) if path.is_file() else {}
        if repository.profile not in profiles:
            continue
        match profiles[repository.profile]:
            case {"outputs": dict()} as profile:
                return path, profile
        raise Refused(f"The profile {repository.profile!r} in {path} has no `outputs`. Check its indents.")
    if chosen:
        raise Refused(f"{raw.label('profiles_dir')} has no profiles.yml with the profile {repository.profile!r}.")
    return None, {"outputs": {}}


def _is_bigquery(output: object) -> TypeGuard[dict[str, Any]]:
    return isinstance(output, dict) and with_defaults(str(output.get("type"))) == "bigquery"


def _target_name(repository: Repository, production: str | None) -> str:
    folder = repository.folder
    kinds = ("macro", "model", "snapshot", "test", "seed")
    paths = [folder / "dbt_project.yml", folder / "selectors.yml"]
    paths += (path for kind in kinds for path in source_files(folder, f"{kind}-paths"))
    code = "\n".join(path.read_text(errors="replace") for path in paths if path.suffix != ".csv" and path.is_file())
    # A package may test it too, and need not be installed yet.
    has_packages = any((folder / name).is_file() for name in ("packages.yml", "dependencies.yml"))
    if not (_TESTS_THE_NAME.search(code) or has_packages):
        return OWN_TARGET
    compared = re.findall(r"""['"]([\w-]+)['"]""", " ".join(_COMPARED_WITH.findall(code)))
    compared += ["prod"] * ("generate_schema_name_for_env" in code)
    return production or next(filter(_PRODUCTION.fullmatch, compared), OWN_TARGET)
