"""Stores that a release wrote in format 1. `remake.py` says how each came about."""

import json
import time
from pathlib import Path

from runner.project import fingerprint
from runner.records import digest
from tests.migrate.fixtures import names_in, rewrite, unpack

FOLDER = Path(__file__).parent
NAMES = names_in(FOLDER)


def restore(name, job, gcs, age=60):
    """Set up `job` and `gcs` as the release left them, `age` seconds after a request's first attempt.

    Returns the facts of the fixture: `env`, `triggers`, `versions`, and `runs` with the oldest first.
    """
    facts = unpack(FOLDER / f"{name}.tar.xz", job, gcs)
    for progress in job.store.glob("*/*/progress.json"):
        _move_start(progress, time.time() - age)
    return facts


def pretend_same_versions(job):
    """As if the release had had the versions that are installed now, since another version lifts a hold."""
    now = {"the version of dbt or dbt-runner": fingerprint.scan(job.project, job.project).versions}
    for progress in job.store.glob("*/*/progress.json"):
        request = json.loads(progress.read_bytes())["state"]["request"]
        rewrite(progress, lambda fields: fields["state"]["request"].update(now))
        # The copies of a request's triggers are named by its digest.
        for copies in job.store.glob(f"runs/*/triggers/{digest(request)}.json"):
            copies.rename(copies.with_stem(digest(request | now)))


def _move_start(progress, started_at):
    """A request lasts 24 hours, so its start is the one stored value that cannot stay as it was written."""
    rewrite(progress, lambda fields: fields["state"].update(started_at=started_at))
    rewrite(progress.with_name("plan.json"), lambda fields: fields.update({"for": [fields["for"][0], started_at]}))
