"""Lets `--state` and `--defer-state` name a store: dbt is given the artifacts of its latest successful run."""

import itertools
from pathlib import Path

from runner.logs.masking import Mask
from runner.outcome import Refused
from runner.project.names import ARTIFACTS, SOURCES_FILE
from runner.reporting.history import listing, read_entries
from runner.reporting.status import run_file
from runner.run.services import Services, Worker
from runner.settings import Settings
from runner.settings.work import ONE_OFF
from runner.store import Store
from runner.store.location import Location

_MOST_RUNS = 1000


def state_arguments(settings: Settings, services: Services, worker: Worker, mask: Mask) -> list[str]:
    """They follow the user's own, and so take their place."""
    arguments = []
    for flag, location in settings.stored_states.items():
        files = _latest_artifacts(services.store(location), flag, location)
        for name, data in files.items():
            path = worker.give_file(f"{flag.lstrip('-')}/{name}", mask.restore_json(data))
        arguments += [flag, str(Path(path).parent)]
    return arguments


def _latest_artifacts(store: Store, flag: str, location: Location) -> dict[str, bytes]:
    for entry in itertools.islice(listing(store), _MOST_RUNS):
        run = read_entries(store, [entry.name]).get(entry.name)
        # A run with another target has its tables elsewhere.
        if run and run.outcome == "succeeded" and run.report and ONE_OFF not in (run.work or "").split(", "):
            found = {name: store.read(run_file(run.run_id, name)) for name in (*ARTIFACTS, SOURCES_FILE)}
            if found[ARTIFACTS[0]]:
                return {name: stored.data for name, stored in found.items() if stored}
    raise Refused(
        f"{flag} names {location}, which has no successful run on record. Give the DBT_RUNNER_STORE of a job that "
        "has run, or a folder with a manifest.json."
    )
