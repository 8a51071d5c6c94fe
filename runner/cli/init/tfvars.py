"""terraform.tfvars, filled in with what `init` found."""

import json
from collections.abc import Iterable

from runner.cli.init.profile import UNSET, Profile
from runner.cli.init.survey import STAND_IN, Survey

INCOMPLETE = b"# dbt could not parse the project, so this file is incomplete. Run dbt-runner init again.\n\n"
_REGIONS = {"US": "us-central1", "EU": "europe-west1"}
_EXAMPLE_JOB = """
  # orders = {
  #   select    = "orders"
  #   trigger   = "gs://YOUR_BUCKET/orders/_READY"
  #   on_upload = true
  # }"""


def tfvars(profile: Profile, found: Survey) -> bytes:
    project, dataset = profile.connection
    location = profile.location or "US"
    location = location.upper() if location.upper() in (*_REGIONS, UNSET) else location.lower()

    def short(ids: Iterable[str]) -> list[str]:
        return sorted(name.removeprefix(f"{project}.") for name in ids if STAND_IN not in name)

    extra = short(found.written - {f"{project}.{dataset}"})
    own = [dataset, *(name for name in extra if "." not in name)]
    unknown = sorted(name for name in {*found.written, *found.read, *found.external_files} if STAND_IN in name)
    sections = [
        f"project  = {_text(project)}\nregion   = {_text(_REGIONS.get(location, location))}\n"
        f"dataset  = {_text(dataset)}\nlocation = {_text(location)}",
        _listing("extra_datasets", extra, "The other datasets that dbt writes. Many are named after dataset."),
        "# Terraform creates each dataset that is not listed here. List exactly those that exist already.\n"
        f"{'' if profile.project and profile.dataset else '# '}existing_datasets = {_list(own)}",
        _listing("source_datasets", short(found.read), "Where the sources are, as DATASET or PROJECT.DATASET."),
        _listing("external_files", short(found.external_files), "The files behind external tables."),
        _listing("policy_taxonomies", short(found.taxonomies), "The taxonomies of the columns' policy tags."),
        f"# These depend on a variable, shown as ?. Add them above: {_list(unknown).replace(STAND_IN, '?')}"
        * bool(unknown),
        _unset("env", found.env, "The project reads these variables with no default."),
        _unset("secrets", found.secrets, "Give each the name of its secret in Secret Manager, not its value."),
        _unset("vars", sorted(found.vars), "The project reads these dbt vars with no default."),
        '# The name of the secret with the token for private dbt packages.\ngit_token_secret = "SET_ME"'
        * found.git_token,
        '# Without this, alerts show only in the console.\n# alert_emails = ["you@example.com"]',
        "# Checks pull requests beside production. Their authors can then read production.\n"
        '# pull_requests = { github_repository_id = 123456789, max_bytes_billed = "500GB" }',
        _jobs(found),
    ]
    return ("\n\n".join(filter(None, sections)) + "\n").encode()


def _jobs(found: Survey) -> str:
    blocks = []
    for name, job in found.proposal.jobs.items():
        settings = job | {"time_zone": "Etc/UTC"}
        width = max(map(len, settings))
        lines = "".join(f"    {key:<{width}} = {_text(value)}\n" for key, value in settings.items())
        blocks.append(f"  {name if name[0].isalpha() else _text(name)} = {{\n{lines}  }}\n")
    return "jobs = {\n" + "\n".join(blocks) + _EXAMPLE_JOB + "\n}"


def _listing(variable: str, values: list[str], comment: str) -> str:
    is_always_shown = variable == "source_datasets"
    return f"# {comment}\n{variable} = {_list(values)}" if values or is_always_shown else ""


def _unset(variable: str, names: Iterable[str], comment: str) -> str:
    lines = "".join(f'  {name} = "SET_ME"\n' for name in names)
    return f"# {comment}\n{variable} = {{\n{lines}}}" if lines else ""


def _list(values: list[str]) -> str:
    return f"[{', '.join(map(_text, values))}]"


def _text(value: str) -> str:
    return json.dumps(value, ensure_ascii=False).replace("${", "$${").replace("%{", "%%{")
