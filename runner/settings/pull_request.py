"""The settings of `ci`, which runs with production's variables but must touch nothing of production's."""

import re
from pathlib import Path

from runner.execution import Execution
from runner.outcome import Refused
from runner.project.pull_request import PullRequest
from runner.records import digest
from runner.settings.options import RawSettings
from runner.settings.values import tidy
from runner.store.location import Location

_MOST_CHARACTERS = 50
_OF_PRODUCTION = (
    *("trigger", "next_trigger", "deployed", "wait", "run_key", "webhook"),
    *("before", "after", "upstream", "upstream_stop"),
)


def production_store(raw: RawSettings) -> Location:
    location: Location | None = raw.get("production_store")
    if location is None:
        raise Refused(
            "DBT_RUNNER_PRODUCTION_STORE names no store. Set it to the DBT_RUNNER_STORE of production's jobs, "
            "such as gs://BUCKET/FOLDER."
        )
    return location


def for_pull_request(raw: RawSettings, typed_id: str, cleans: bool, execution: Execution) -> RawSettings:
    number = tidy(typed_id).removeprefix("#").lower()
    if not re.fullmatch(r"[a-z0-9]+(_[a-z0-9]+)*", number) or len(number) > _MOST_CHARACTERS:
        raise Refused(
            f"--pr {typed_id[:100]!r} cannot be part of a dataset's name. Give the pull request's number, or up to "
            f"{_MOST_CHARACTERS} letters and digits, with single underscores between them."
        )
    production = production_store(raw)
    store = _own_store(raw, execution)
    if str(store).startswith(str(production)) or str(production).startswith(f"{store}pull-requests/"):
        raise Refused(
            f"The store of the pull requests, {store}, lies in production's, which `ci` only reads. "
            "Set DBT_RUNNER_STORE to another bucket or folder."
        )
    deployment = digest(str(production))[:16]
    flags = {**raw.flags, **dict.fromkeys(_OF_PRODUCTION, ""), "store": f"{store}pull-requests/{number}/"}
    flags["reuse"] = "none" if raw.get("reuse") == "none" else "all"
    return RawSettings(flags, raw.env, raw.dbt_args, "ci", PullRequest(number, deployment, cleans))


def _own_store(raw: RawSettings, execution: Execution) -> Location:
    if store := raw.get("store"):
        assert isinstance(store, Location)
        return store
    if raw.text("store") or execution.on_cloud_run:
        raise Refused(
            "`ci` needs a store of its own. Set DBT_RUNNER_STORE to a bucket or folder that is not production's."
        )
    folder = raw.get("project_dir", Path.cwd())
    return Location(None, (folder / ".dbt-runner-ci").as_posix()).as_folder()
