"""Reads what a store of format 1 kept in place of the ledger, so that no append is repeated and no batch forgotten.

These documents are never changed or deleted. Each counts only for a table of which the ledger does not know better.
"""

import contextlib
import gzip
from collections.abc import Callable, Iterable, Mapping
from functools import cached_property
from typing import TypeVar

import msgspec
from msgspec.structs import replace

from runner.coordination.lease import Holder, Lease, Sighting
from runner.coordination.tickets import BOARD, LEASES
from runner.coordination.trigger import Triggers
from runner.execution import Execution
from runner.logs import Log
from runner.project.plan import NodeResult
from runner.protocol import BaselineOffer, Claims, Writer
from runner.records import CALLERS, Appends, Batch, Batches, Record, Tokens, digest, trigger_token
from runner.reporting.archive import TriggerCopies
from runner.reuse.appends import taken_as_served
from runner.settings import Settings
from runner.state import attempts, request
from runner.state.completion import Completion
from runner.state.request import AttemptResult, Setup
from runner.store import Store
from runner.store.base import Conflict
from runner.store.documents import load, save

T = TypeVar("T")
_LEASE = f"{LEASES}format-1.json"


class Request(Setup, frozen=True):
    trigger: str = msgspec.field(name="the trigger")


class State(msgspec.Struct):
    request: Request
    started_at: float
    attempts: dict[str, AttemptResult]
    planned: bool
    finished: dict[str, NodeResult]
    ever_finished: list[str]
    failed_tests: list[str]
    last_failure: str | None
    bytes_billed: int


class Progress(msgspec.Struct):
    state: State


class Debt(msgspec.Struct):
    table: str
    request: str
    window: list[Batch]
    missing: list[Batch]


class Conditions(msgspec.Struct, frozen=True):
    profile: str = msgspec.field(name="the profile")
    environment: str = msgspec.field(name="the environment")
    flags: str = msgspec.field(name="dbt's flags")


class Facts(msgspec.Struct):
    built: list[str]
    load_times: dict[str, str | None] | None


class Baseline(msgspec.Struct):
    run_id: str
    conditions: Conditions
    facts: Facts
    # Compressed with gzip.
    manifest: bytes


class Touched(msgspec.Struct):
    """The nodes that runs have set out to build since the baseline."""

    since: str
    nodes: list[str]


class Migration:
    """For one job's request, whose documents are in `folder`. `origin` names its triggers, if it has any."""

    def __init__(
        self, store: Store, folder: str | None, triggers: Triggers, origin: str | None, caller: list[str], log: Log
    ) -> None:
        self._store = store
        self._folder = folder
        self._triggers = triggers
        self._origin = origin
        self._caller = caller
        self._log = log

    def _load(self, name: str, kind: type[T]) -> T | None:
        return load(self._store, f"{self._folder}/{name}", kind).body if self._folder else None

    def _progress(self) -> State | None:
        found = self._load("progress.json", Progress)
        return found.state if found else None

    def attempts(self) -> attempts.State | None:
        if (old := self._progress()) is None:
            return None
        return attempts.State(
            request.Request.of(old.request, old.request.trigger),
            old.request.id,
            old.started_at,
            attempts=old.attempts,
            last_failure=old.last_failure,
            bytes_billed=old.bytes_billed,
        )

    def records(self, records: dict[str, Record], writers: Mapping[str, Writer]) -> dict[str, Record]:
        """With what each model had appended for, and the batches that it was owed."""
        upgraded = dict(records)
        for key, writer in writers.items():
            table = records[key].table
            if writer.is_batched and not table.batches and (owed := self._owed(writer.relation)):
                table = replace(table, batches=Batches([], owed))
            elif not writer.is_batched and (tokens := self._appended.get(writer.unique_id)):
                table = replace(table, appends=taken_as_served(table.appends or Appends(), tokens))
            upgraded[key] = replace(records[key], table=table)
        return upgraded

    @cached_property
    def _appended(self) -> dict[str, Tokens]:
        """For each node that the last complete request built or the latest one finished: what it has served."""
        served: dict[str, Tokens] = {}
        if (done := self._load("complete.json", Completion)) and done.request is None:
            served |= dict.fromkeys(done.statuses, self._tokens(map(self._triggers.token, done.triggers)))
        if state := self._progress():
            name = f"triggers/{digest(msgspec.to_builtins(state.request))}.json"
            runs = [*state.attempts, *{result["reused_from"] for result in state.finished.values()}]
            copies = (load(self._store, f"runs/{run}/{name}", TriggerCopies).body for run in runs if self._origin)
            found = next(filter(None, copies), TriggerCopies([])).triggers
            served |= dict.fromkeys(
                state.ever_finished, self._tokens(trigger_token(c.uri, c.generation) for c in found)
            )
        return served

    def _tokens(self, of_triggers: Iterable[str]) -> Tokens:
        return {self._origin: list(of_triggers)} if self._origin else {CALLERS: self._caller}

    def _owed(self, table: str) -> list[Batch]:
        found = load(self._store, name := f"batches/{table}.json", Debt)
        if found.damaged:
            uri = self._store.uri(name)
            self._log.warning("resume", f"{uri} is damaged, so a microbatch model may lack batches that it owed.")
        return found.body.missing if found.body else []


def baseline(
    store: Store, job: str | None, settings: Settings, setup: Setup, give_file: Callable[[str, bytes], str]
) -> BaselineOffer:
    folder = f"baselines/{digest([job, settings.target, setup.selection, setup.vars])}"
    run = load(store, f"{folder}/complete.json", Baseline).body
    if run is None or run.conditions != Conditions(setup.target, setup.environment, digest(settings.dbt_args)):
        return BaselineOffer()
    since = load(store, f"{folder}/touched.json", Touched)
    if since.damaged:
        return BaselineOffer()
    touched = since.body.nodes if since.body and since.body.since == run.run_id else []
    manifest = give_file("baseline/manifest.json", gzip.decompress(run.manifest))
    return BaselineOffer(manifest, sorted(set(run.facts.built).difference(touched)))


def holder_of_store(store: Store) -> Holder | None:
    """Format 1 kept its one lock under the board's name, and refuses a newer format. So the two never overlap."""
    holder = load(store, BOARD, Holder).body
    return holder if holder and not holder.released else None


class StoreLock:
    """It stands where the board will, and an execution of that format may still hold it."""

    def __init__(self, store: Store, execution: Execution, ttl: float) -> None:
        self._store = store
        self._lock = Lease(store, BOARD, execution, ttl)

    def __call__(self) -> Sighting:
        """Once it is free, any jobs that its holder left are on record as those of a dead run."""
        # Before the look, so that a run which has moved on since is not written over.
        before, seen = self._store.generation_of(_LEASE), self._lock.look()
        if seen.is_free and seen.holder and seen.holder.jobs:
            # It claims everything, so that whoever comes first cancels them.
            left = replace(seen.holder, released=True, turn=seen.document.generation, claims=Claims(is_exclusive=True))
            with contextlib.suppress(Conflict):
                save(self._store, _LEASE, left, before)
        return seen
