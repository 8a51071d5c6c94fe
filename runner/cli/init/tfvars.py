"""terraform.tfvars, filled in with what `init` found."""

import json
import re
from collections.abc import Iterable

from runner.cli.init.profile import Profile
from runner.cli.init.survey import STAND_IN, Needs, Survey

UNKNOWN_PROJECT = "YOUR_PROJECT_ID"
_SCHEDULES = {
    "hourly": "0 * * * *",
    "nightly": "15 2 * * *",
    "daily": "15 6 * * *",
    "weekly": "30 3 * * SUN",
    "monthly": "45 4 1 * *",
}
_INTERVAL = re.compile(r"(?:every_?)?(\d+)_?(m|mins?|minutes?|h|hrs?|hours?|hourly)")
_REGIONS = {"US": "us-central1", "EU": "europe-west1"}
_EXAMPLE_JOB = """
  # orders = {
  #   select    = "orders"
  #   trigger   = "gs://YOUR_BUCKET/orders/_READY"
  #   on_upload = true
  # }"""


def connection_of(profile: Profile) -> tuple[str, str]:
    return profile.project or UNKNOWN_PROJECT, profile.dataset or "analytics"


def tfvars(profile: Profile, needs: Needs, found: Survey) -> bytes:
    project, dataset = connection_of(profile)
    location = profile.location or "US"
    location = location.upper() if location.upper() in _REGIONS else location.lower()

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
        _unset("env", needs.env, "The project reads these variables with no default."),
        _unset("secrets", needs.secrets, "Give each the name of its secret in Secret Manager, not its value."),
        _unset("vars", sorted(found.vars), "The project reads these dbt vars with no default."),
        '# The name of the secret with the token for private dbt packages.\ngit_token_secret = "SET_ME"'
        * needs.git_token,
        '# Without this, alerts show only in the console.\n# alert_emails = ["you@example.com"]',
        "# Checks pull requests beside production. Their authors can then read production.\n"
        '# pull_requests = { github_repository_id = 123456789, max_bytes_billed = "500GB" }',
        _jobs(found),
    ]
    return ("\n\n".join(filter(None, sections)) + "\n").encode()


def _schedule_for(name: str) -> str | None:
    """The schedule that a tag's or selector's name suggests."""
    if not re.fullmatch(r"[A-Za-z0-9_.-]+", name):
        return None
    plain = re.sub(r"[.-]", "_", name.lower())
    words = plain.split("_")
    if {"no", "not", "non", "skip", "exclude", "except", "without"} & {*words}:
        return None
    if interval := _INTERVAL.fullmatch(plain):
        count, is_minutes = int(interval[1]), interval[2][0] == "m"
        # Without a word for it, 12m could be months.
        if 0 < count < (60 if is_minutes else 24) and (interval[2] != "m" or "every" in plain):
            return f"*/{count} * * * *" if is_minutes else f"0 */{count} * * *"
    return next((cron for word, cron in _SCHEDULES.items() if word in words), None)


def _jobs(found: Survey) -> str:
    # A selector comes last and so wins, since one that is named like a tag usually refines it.
    choices = [(tag, f"select    = {_text(f'tag:{tag}')}") for tag in sorted(found.tags)]
    choices += [(name, f"selector  = {_text(name)}") for name in sorted(found.selectors)]
    jobs = {
        re.sub(r"[_.]", "-", name.lower())[:24].strip("-"): [selection, f"schedule  = {_text(schedule)}"]
        for name, selection in choices
        if (schedule := _schedule_for(name))
    }
    note = "# A job for each tag or selector that is named like a schedule. Other models are built only as ancestors.\n"
    blocks = [
        f"  {key if key[0].isalpha() else _text(key)} = {{\n"
        + "".join(f"    {line}\n" for line in [*lines, 'time_zone = "Etc/UTC"'])
        + "  }\n"
        for key, lines in (jobs or {"daily": ['schedule  = "0 6 * * *"']}).items()
    ]
    return note * bool(jobs) + "jobs = {\n" + "\n".join(blocks) + _EXAMPLE_JOB + "\n}"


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
