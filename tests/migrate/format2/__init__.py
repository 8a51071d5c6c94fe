"""Stores that a release wrote in format 2. `remake.py` says how each came about."""

import json
import time
from pathlib import Path

from runner.records import digest
from tests.migrate.fixtures import STORES, names_in, rewrite, unpack

FOLDER = Path(__file__).parent
NAMES = names_in(FOLDER)


def restore(name, job, gcs, age=60):
    """Set up `job` and `gcs` as the release left them, `age` seconds after a request's first attempt.

    Returns the facts of the fixture: `env`, `triggers`, `versions`, and `runs` with the oldest first.
    """
    facts = unpack(FOLDER / f"{name}.tar.xz", job, gcs)
    for attempts in job.store.glob("*/*/attempts.json"):
        _move_start(job.store, attempts, time.time() - age)
    if str(job.env["DBT_RUNNER_STORE"]).startswith("gs://"):
        for path in (path for store in STORES for path in (job.folder / store).rglob("*") if path.is_file()):
            gcs.put(path.relative_to(job.folder).as_posix(), path.read_bytes())
    return facts


def _move_start(store, attempts, started_at):
    """A request lasts 24 hours, so its start cannot stay as it was written. The ledger knows it by that start."""
    state = json.loads(attempts.read_bytes())
    request = digest([state["request"][part] for part in ("trigger", "selection", "vars")])
    before, after = digest([request, state["started_at"]]), digest([request, started_at])
    rewrite(attempts, lambda fields: fields.update(started_at=started_at))
    for record in store.glob("ledger/*.json"):
        rewrite(record, lambda fields: fields.update(json.loads(json.dumps(fields).replace(before, after))))
