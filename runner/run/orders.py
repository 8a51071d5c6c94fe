"""From the settings to what a worker is told."""

import itertools
import re
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import msgspec

from runner.logs.masking import Mask
from runner.outcome import Refused
from runner.phrases import some
from runner.project.names import ARTIFACTS, PER_RUN_VARIABLES, SOURCES_FILE, WINDOW_VARIABLES
from runner.protocol import BuildOrder, Command, Order
from runner.reporting.history import HistoryEntry, listing, read_entries
from runner.reporting.status import STATUS, run_file
from runner.run.services import Services
from runner.run.worker_process import Worker
from runner.settings import Settings
from runner.settings.options import OPTIONS
from runner.settings.work import ONE_OFF
from runner.store import Store
from runner.store.documents import load_all
from runner.store.location import Location

_MOST_RUNS = 1000
_PAGE = 30
_MANIFEST = ARTIFACTS[0]
_MASKED_SCHEMA, _MASKED_DATABASE = (re.compile(rb'"%s": "[^"]*\*{5}' % key) for key in (b"schema", b"database"))


def order_for(command: Command, settings: Settings, build: BuildOrder | None, more_args: list[str]) -> Order:
    args = ["--project-dir", str(settings.project_dir), "--profiles-dir", str(settings.profiles_dir)]
    args += ["--target", settings.target] if settings.target else []
    dbt_vars = _one_line(settings.vars) if settings.vars else ""
    args += ["--vars", dbt_vars] if dbt_vars else []
    settings_variables = (option.variables for option in OPTIONS.values() if option.name != "target")
    return Order(
        command=command,
        project_dir=str(settings.project_dir),
        target=settings.target,
        common_args=args,
        vars=dbt_vars,
        build_args=[*(["--full-refresh"] if settings.full_refresh else []), *settings.dbt_args, *more_args],
        selection=settings.selection,
        per_run_variables=sorted(PER_RUN_VARIABLES.union(*settings_variables, WINDOW_VARIABLES)),
        before=settings.before,
        after=settings.after,
        pull_request=settings.pull_request,
        build=build,
    )


def _one_line(dbt_vars: Mapping[str, Any]) -> str:
    import yaml

    return yaml.safe_dump(
        dict(dbt_vars), sort_keys=False, allow_unicode=True, default_flow_style=True, width=sys.maxsize
    ).strip()


def state_arguments(settings: Settings, services: Services, worker: Worker, mask: Mask) -> list[str]:
    """Where `--state` or `--defer-state` names a store, dbt is given the artifacts of its latest successful run.

    These arguments follow the user's own, and so take their place.
    """
    arguments = []
    for flag, location in settings.stored_states.items():
        files = _latest_artifacts(services.store(location), flag, location, settings)
        restored = {name: mask.restore_json(data) for name, data in files.items()}
        # A developer has production's value for the project, but may well have their own for the dataset.
        if settings.defers and (
            _MASKED_SCHEMA.search(files[_MANIFEST]) or _MASKED_DATABASE.search(restored[_MANIFEST])
        ):
            raise Refused(
                f"{flag} names {location}, where a secret is masked in the name of a dataset or a project, so this run "
                "cannot defer to it. Give a folder with production's manifest.json, or keep the secret out of the name."
            )
        for name, data in restored.items():
            path = worker.give_file(f"{flag.lstrip('-')}/{name}", data)
        arguments += [flag, str(Path(path).parent)]
    return arguments


def _latest_artifacts(store: Store, flag: str, location: Location, settings: Settings) -> dict[str, bytes]:
    entries = (read_entries(store, [each.name]).get(each.name) for each in itertools.islice(listing(store), _MOST_RUNS))
    good = (run for run in entries if run and run.outcome == "succeeded" and run.report)
    # A run with another target than its job's has its tables elsewhere.
    runs: Iterator[HistoryEntry] = (run for run in good if ONE_OFF not in (run.work or "").split(", "))
    if settings.defers:
        runs = itertools.chain(_others_first(store, runs, settings.target, f"{flag} names {location}"), runs)
    for run in runs:
        found = {name: store.read(run_file(run.run_id, name)) for name in (*ARTIFACTS, SOURCES_FILE)}
        if found[_MANIFEST]:
            return {name: stored.data for name, stored in found.items() if stored}
    raise Refused(
        f"{flag} names {location}, which has no successful run on record. Give the DBT_RUNNER_STORE of a job that "
        "has run, or a folder with a manifest.json."
    )


class _Targeted(msgspec.Struct):
    """Of a run's status. None stands for the default of that run's own profile."""

    run_id: str
    target: str | None = None
    target_digest: str = ""
    defers: bool = False


def _others_first(store: Store, runs: Iterator[HistoryEntry], own: str | None, named: str) -> list[HistoryEntry]:
    """Developers' runs may be in production's store too."""
    read: list[tuple[HistoryEntry, _Targeted]] = []
    while all(status.defers for _, status in read) and (page := list(itertools.islice(runs, _PAGE))):
        statuses = load_all(store, [run_file(run.run_id, STATUS) for run in page], _Targeted).values()
        by_id = {each.run_id: each for each in statuses}
        read += ((run, by_id[run.run_id]) for run in page if run.run_id in by_id)
    # A target in which every run has deferred may hold few of the tables that their manifests name.
    whole = [(run, status) for run, status in read if not status.defers] or read
    # A Cloud Run job's profile is not the developer's, so neither is its default.
    others = [status for run, status in whole if status.target != own or (run.job and not own)]
    # Nothing tells a production that always defers from a job that checks changes against this target.
    is_unclear = not others and any(run.job for run, _ in read) and not any(run.job for run, _ in whole)
    rivals = [status for run, status in read if run.job or not status.defers] if is_unclear else others
    # A status from 0.2 has only the name.
    by_name = {each.target: each.target_digest for each in rivals if each.target_digest}
    if len({each.target_digest or by_name.get(each.target, each.target) for each in rivals}) > 1:
        names = sorted({each.target or "a profile's default" for each in rivals})
        found = f"the targets {some(names)}" if len(names) > 1 else f"several targets or datasets, each as {names[0]}"
        raise Refused(
            f"{named}, which has runs of {found}. Give a folder with the manifest.json of the one to defer to. The "
            "store has it under runs/."
        )
    chosen = others or [status for _, status in whole]
    ids, digests = {each.run_id for each in chosen}, {each.target_digest for each in chosen} - {""}
    first = [run for run, status in read if run.run_id in ids or status.target_digest in digests]
    return first + [run for run, _ in whole]
